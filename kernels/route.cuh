// What route.cu writes for each image: one of these routes, then its highest cosine with any prototype.
#pragma once

constexpr int ROUTE_FIELDS = 2;
constexpr float ROUTE_RETAIN = 0.0f, ROUTE_FORGET = 1.0f, ROUTE_SUPPRESS = 2.0f, ROUTE_OVERFLOW = 3.0f;

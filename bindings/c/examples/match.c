// Embeds the people in one frame, and finds them again in the next.
//
//     cc match.c $(pkg-config --cflags --libs reid) -o match && ./match [MODEL [DEVICE]]
#include <reid.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 320, HEIGHT = 240, BOXES = 3 };

static unsigned char pixels[HEIGHT][WIDTH][3];

static void check(ReidStatus status) {
    if (status == REID_OK) return;
    fprintf(stderr, "error %d: %s\n", status, reid_last_error());
    exit(1);
}

// Stands in for a camera and a detector: draws a shirt over dark trousers, and returns their box.
static ReidBox draw_person(int left, int top, int shirt_channel) {
    for (int y = 0; y < 120; ++y) {
        for (int x = 8; x < 42; ++x) {
            memset(pixels[top + y][left + x], 30, 3);
            if (y < 60) pixels[top + y][left + x][shirt_channel] = 210;
        }
    }
    return (ReidBox){left, top, left + 50, top + 120};
}

int main(int argc, char **argv) {
    ReidOptions options = {.model_path = argc > 1 ? argv[1] : NULL, .device = argc > 2 ? argv[2] : NULL};
    ReidEngine *engine;
    ReidGallery *gallery;
    check(reid_engine_open(&options, &engine));
    check(reid_gallery_open(engine, NULL, &gallery));
    printf("running on %s\n", reid_engine_device(engine));

    const size_t dimension = reid_engine_dimension(engine);
    float *embeddings = malloc(BOXES * dimension * sizeof(float));
    ReidBoxStatus statuses[BOXES];
    ReidBox boxes[BOXES];
    ReidFrame frame = {
        .planes = {pixels}, .pitches = {sizeof pixels[0]}, .width = WIDTH, .height = HEIGHT,
        .format = REID_FORMAT_BGR, .boxes = boxes, .box_count = 2,
    };

    const char *names[] = {"blue shirt", "red shirt"};
    memset(pixels, 150, sizeof pixels);
    boxes[0] = draw_person(20, 30, 0);
    boxes[1] = draw_person(200, 60, 2);
    check(reid_embed(engine, &frame, 1, embeddings, statuses, BOXES));
    for (size_t i = 0; i < frame.box_count; ++i) {
        if (statuses[i] == REID_BOX_OK) check(reid_gallery_add(gallery, names[i], embeddings + i * dimension));
    }

    // They change places, the light dims, and the detector gives one box that is not in the frame.
    memset(pixels, 135, sizeof pixels);
    boxes[0] = draw_person(40, 90, 2);
    boxes[1] = (ReidBox){400, 10, 450, 130};
    boxes[2] = draw_person(240, 10, 0);
    frame.box_count = 3;
    check(reid_embed(engine, &frame, 1, embeddings, statuses, BOXES));

    ReidMatches *matches;
    check(reid_gallery_search(gallery, embeddings, frame.box_count, 1, &matches));
    for (size_t i = 0; i < frame.box_count; ++i) {
        const ReidMatch *best = reid_matches_get(matches, i, 0);
        if (statuses[i] == REID_BOX_OK && best) {
            printf("box %zu: %s, similarity %.2f\n", i, best->source, best->similarity);
        } else {
            printf("box %zu: no embedding, status %d\n", i, statuses[i]);
        }
    }

    reid_matches_free(matches);
    free(embeddings);
    reid_gallery_free(gallery);
    reid_engine_free(engine);
    return 0;
}

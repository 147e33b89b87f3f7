// The C library's caller for python/tests/agrees.py, which describes its arguments and its output.
#include <reid.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ReidStatus status) {
    if (status == REID_OK) return;
    fprintf(stderr, "%s\n", reid_last_error());
    exit(1);
}

int main(int argc, char **argv) {
    const size_t width = atoi(argv[2]), height = atoi(argv[3]), count = (argc - 4) / 4;
    unsigned char *pixels = malloc(width * height * 3);
    if (fread(pixels, width * 3, height, stdin) != height) return 1;
    ReidBox boxes[count];
    for (size_t i = 0; i < count; ++i) {
        char **corners = argv + 4 + 4 * i;
        boxes[i] = (ReidBox){atof(corners[0]), atof(corners[1]), atof(corners[2]), atof(corners[3])};
    }
    const ReidFrame frame = {
        .planes = {pixels}, .pitches = {width * 3}, .width = width, .height = height, .format = REID_FORMAT_BGR,
        .boxes = boxes, .box_count = count,
    };

    ReidEngine *engine;
    check(reid_engine_open(&(ReidOptions){.device = argv[1]}, &engine));
    const size_t dimension = reid_engine_dimension(engine);
    float embeddings[count * dimension];
    ReidBoxStatus statuses[count];
    check(reid_embed(engine, &frame, 1, embeddings, statuses, count));
    for (size_t i = 0; i < count * dimension; ++i) printf("%.9g%c", embeddings[i], (i + 1) % dimension ? ' ' : '\n');
    reid_engine_free(engine);
    free(pixels);
    return 0;
}

// What the C layer adds to the Rust library: its formats, tickets, galleries, log and errors.
#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <reid.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { WIDTH = 16, HEIGHT = 32, PITCH = 70, DIMENSION = 512, THREADS = 4 };

static ReidEngine *engine;
static unsigned char rgb[HEIGHT][PITCH];
static const ReidBox whole = {0, 0, WIDTH, HEIGHT};
static float expected[DIMENSION];

#define ASSERT_FAILS(call, status, words) assert((call) == (status) && strstr(reid_last_error(), (words)))

static ReidFrame frame_of(const void *pixels, uint32_t format) {
    return (ReidFrame){.planes = {pixels}, .pitches = {PITCH}, .width = WIDTH, .height = HEIGHT, .format = format,
                       .boxes = &whole, .box_count = 1};
}

static bool embeds_as(ReidFrame frame, const float *wanted) {
    float found[DIMENSION];
    ReidBoxStatus status;
    assert(reid_embed(engine, &frame, 1, found, &status, 1) == REID_OK && status == REID_BOX_OK);
    return memcmp(found, wanted, sizeof found) == 0;
}

static void each_format_equals_its_twin(void) {
    const struct { uint32_t format; int step, red; } packed[] = {
        {REID_FORMAT_BGR, 3, 2}, {REID_FORMAT_RGBA, 4, 0}, {REID_FORMAT_BGRA, 4, 2}};
    for (int i = 0; i < 3; ++i) {
        unsigned char twin[HEIGHT][PITCH] = {{0}};
        for (int y = 0; y < HEIGHT; ++y)
            for (int x = 0; x < WIDTH; ++x)
                for (int c = 0; c < 3; ++c)
                    twin[y][x * packed[i].step + (packed[i].red ? 2 - c : c)] = rgb[y][3 * x + c];
        assert(embeds_as(frame_of(twin, packed[i].format), expected));
    }

    // In limited-range BT.709, Y, U and V of 100, 90 and 170 are 173, 84 and 18.
    unsigned char flat[HEIGHT][PITCH], y[HEIGHT][PITCH], u[HEIGHT][PITCH], v[HEIGHT][PITCH], uv[HEIGHT][PITCH];
    for (int row = 0; row < HEIGHT; ++row) {
        for (int x = 0; x < PITCH; ++x) {
            flat[row][x] = (unsigned char[]){173, 84, 18}[x % 3];
            y[row][x] = 100, u[row][x] = 90, v[row][x] = 170, uv[row][x] = x % 2 ? 170 : 90;
        }
    }
    float orange[DIMENSION];
    ReidBoxStatus status;
    ReidFrame frame = frame_of(flat, REID_FORMAT_RGB);
    assert(reid_embed(engine, &frame, 1, orange, &status, 1) == REID_OK && !embeds_as(frame, expected));
    frame = frame_of(y, REID_FORMAT_NV12);
    frame.planes[1] = uv, frame.pitches[1] = frame.pitches[2] = PITCH;
    ASSERT_FAILS(reid_embed(engine, &frame, 1, orange, &status, 1), REID_ERROR_ARGUMENT, "frame 0: `matrix` is 0");
    frame.matrix = REID_MATRIX_BT709, frame.range = REID_RANGE_LIMITED;
    assert(embeds_as(frame, orange));
    frame.format = REID_FORMAT_I420, frame.planes[1] = u, frame.planes[2] = v, frame.memory = REID_MEMORY_PINNED;
    assert(embeds_as(frame, orange));
}

static void *a_ticket_gives_each_box_its_status(void *unused) {
    const ReidBox boxes[] = {{5, 5, 5, 9}, {9, 5, 5, 9}, {NAN, 0, 5, 9}, {50, 0, 60, 9}, {-9, -9, 99, 99}};
    const ReidBoxStatus wanted[] = {
        REID_BOX_EMPTY, REID_BOX_INVERTED, REID_BOX_NOT_FINITE, REID_BOX_OUTSIDE, REID_BOX_OK};
    ReidFrame frame = frame_of(rgb, REID_FORMAT_RGB);
    frame.boxes = boxes, frame.box_count = 5;
    ReidTicket *ticket;
    float found[5][DIMENSION];
    ReidBoxStatus statuses[5];
    assert(reid_submit(engine, &frame, 1, true, &ticket) == REID_OK && reid_ticket_is_ready(ticket, 60000000));
    ASSERT_FAILS(reid_ticket_collect(ticket, *found, statuses, 4), REID_ERROR_ARGUMENT, "there are 5 boxes");
    assert(reid_ticket_collect(ticket, (float *)found, statuses, 5) == REID_OK);
    assert(!memcmp(statuses, wanted, sizeof wanted));
    assert(!memcmp(found[4], expected, sizeof expected) && found[0][0] == 0);
    ASSERT_FAILS(reid_ticket_collect(ticket, *found, statuses, 5), REID_ERROR_ARGUMENT, "collected already");
    reid_ticket_free(ticket);
    return unused;
}

static void a_gallery_is_saved_and_searched(void) {
    ReidGallery *gallery;
    ReidMatches *matches;
    size_t rows;
    assert(reid_gallery_open(engine, NULL, &gallery) == REID_OK);
    assert(reid_gallery_add(gallery, "gone", expected) == REID_OK);
    assert(reid_gallery_add(gallery, "zo\xc3\xab", expected) == REID_OK);
    ASSERT_FAILS(reid_gallery_add(gallery, "\xff", expected), REID_ERROR_ARGUMENT, "not UTF-8");
    assert(reid_gallery_remove(gallery, "gone") == REID_OK);
    assert(reid_gallery_save(gallery, "gallery.safetensors") == REID_OK);
    reid_gallery_free(gallery);

    assert(reid_gallery_open(engine, "gallery.safetensors", &gallery) == REID_OK);
    assert(reid_gallery_size(gallery, &rows) == REID_OK && rows == 1);
    assert(reid_gallery_search(gallery, expected, 1, 5, &matches) == REID_OK);
    reid_gallery_free(gallery);
    const ReidMatch *best = reid_matches_get(matches, 0, 0);
    assert(!strcmp(best->source, "zo\xc3\xab") && best->similarity > 0.999f);
    assert(!reid_matches_get(matches, 0, 1) && !reid_matches_get(matches, 1, 0));
    reid_matches_free(matches);
}

// policy.safetensors forgets everyone.
static void rows_are_found_by_camera_and_time_and_expire(void) {
    ReidGallery *gallery;
    assert(reid_gallery_open(engine, NULL, &gallery) == REID_OK && !mkdir("archive", 0700));
    for (int i = 0; i < 4; ++i)
        assert(reid_gallery_add_with(gallery, "a", expected, i < 3 ? "gate" : "yard", 100 + i, i / 2) == REID_OK);
    assert(reid_gallery_save(gallery, "archive/clip.safetensors") == REID_OK);

    const char *gate = "gate";
    const ReidSearch search = {.top = 9, .filter = {.cameras = &gate, .camera_count = 1}};
    ReidRows *rows;
    for (int in_archive = 0; in_archive < 2; ++in_archive) {
        assert((in_archive ? reid_archive_find(engine, "archive", expected, 1, &search, &rows)
                           : reid_gallery_find(gallery, expected, 1, &search, &rows)) == REID_OK);
        const ReidRow *second = reid_rows_get(rows, 0, 1);
        assert(second->track == 1 && second->time == 102 && !strcmp(second->camera, gate) && !reid_rows_get(rows, 0, 2));
        assert(in_archive ? !strcmp(second->gallery, "archive/clip.safetensors") : !second->gallery);
        reid_rows_free(rows);
    }
    size_t dropped;
    assert(reid_gallery_expire(gallery, 101.5, NULL, &dropped) == REID_OK && dropped == 2);
    assert(reid_gallery_rows(gallery, &(ReidFilter){.to = 102.5}, &rows) == REID_OK);
    assert(reid_rows_get(rows, 0, 0)->time == 102 && !reid_rows_get(rows, 0, 1));
    assert(reid_archive_expire("archive", 999, &search.filter, &dropped) == REID_OK && dropped == 3);
    reid_rows_free(rows);
    reid_gallery_free(gallery);
}

static void an_onnx_file_opens_with_a_preset(void) {
    float found[2][8];
    for (int i = 0; i < 2; ++i) {
        const ReidSetting preset = {"preset", i ? "openvino-retail" : "torchreid"};
        const ReidFrame frame = frame_of(rgb, REID_FORMAT_RGB);
        ReidEngine *other;
        ReidBoxStatus status;
        ASSERT_FAILS(reid_engine_open_with(&(ReidOptions){.model_path = "x"}, &preset, 1, &other), REID_ERROR_ARGUMENT, "only an .onnx");
        assert(reid_engine_open_with(&(ReidOptions){.model_path = "tiny.onnx", .device = "cpu"}, &preset, 1, &other) == REID_OK);
        assert(reid_engine_dimension(other) == 8 && reid_embed(other, &frame, 1, found[i], &status, 1) == REID_OK);
        reid_engine_free(other);
    }
    assert(memcmp(found[0], found[1], sizeof found[0]));
}

static void a_person_is_enrolled_and_removed(void) {
    const ReidFrame frame = frame_of(rgb, REID_FORMAT_RGB);
    ASSERT_FAILS(reid_engine_enrol(engine, "own-policy", "x", &frame, 1, NULL), REID_ERROR_POLICY, "no threshold");
    assert(reid_engine_enrol(engine, "own-policy", "x", &frame, 1, &(float){0.9f}) == REID_OK);
    float found[DIMENSION];
    ReidBoxStatus status;
    assert(reid_embed(engine, &frame, 1, found, &status, 1) == REID_OK && status == REID_BOX_SUPPRESSED);
    assert(reid_engine_remove_person(engine, "own-policy", "x") == REID_OK && embeds_as(frame, expected));
}

static void people_keep_their_ids(void) {
    ReidIdentities *identities;
    const ReidSetting settings[] = {{"threshold", "0.8"}, {"evidence", "1"}, {"evidence", "many"}};
    ASSERT_FAILS(reid_identities_open(engine, NULL, settings, 3, &identities), REID_ERROR_ARGUMENT, "\"many\"");
    assert(reid_identities_open(engine, NULL, settings, 2, &identities) == REID_OK);
    const ReidSighting seen[] = {{.track = 7, .embedding = expected}, {.track = -1, .area = &whole, .is_suppressed = true}};
    ReidIdentity found[2];
    for (int frame = 0; frame < 3; ++frame) {
        assert(reid_identities_update(identities, "gate", 100 + frame, seen, 2, found) == REID_OK);
        assert(found[0].person == (frame == 2) && found[1].track == -2 && found[1].is_suppressed);
    }
    ASSERT_FAILS(reid_identities_update(identities, "gate", NAN, seen, 2, found), REID_ERROR_ARGUMENT, "not a time");
    ReidVisits *visits;
    assert(reid_identities_settle(identities, &visits) == REID_OK && !reid_visits_get(visits, 2));
    const ReidVisit *visit = reid_visits_get(visits, 0);
    assert(!strcmp(visit->camera, "gate") && visit->first == 100 && visit->last == 102 && visit->identity.person == 1);
    reid_visits_free(visits);
    assert(reid_identities_save(identities, "people.safetensors", 0) == REID_OK);
    reid_identities_free(identities);

    ReidIdentityStatistics counts;
    assert(reid_identities_open(engine, "people.safetensors", settings, 2, &identities) == REID_OK);
    assert(reid_identities_update(identities, "yard", 500, seen, 1, found) == REID_OK && found[0].person == 1);
    assert(reid_identities_statistics(identities, &counts) == REID_OK);
    assert(counts.people == 1 && counts.returns == 1 && counts.threshold == 0.8f);
    reid_identities_free(identities);
}

static void a_policy_reaches_embeddings_and_galleries(void) {
    ReidGallery *gallery;
    ReidEngine *born_with_it;
    assert(reid_gallery_open(engine, "gallery.safetensors", &gallery) == REID_OK);
    const ReidOptions options = {.device = "cpu", .policy_path = "policy.safetensors"};
    assert(reid_engine_open(&options, &born_with_it) == REID_OK);
    assert(reid_engine_set_policy(engine, "policy.safetensors") == REID_OK);
    ASSERT_FAILS(reid_engine_set_policy(engine, "gallery.safetensors"), REID_ERROR_FORMAT, "gallery.safetensors");
    for (int i = 0; i < 2; ++i) {
        const ReidFrame frame = frame_of(rgb, REID_FORMAT_RGB);
        float found[DIMENSION], zeros[DIMENSION] = {0};
        ReidBoxStatus status;
        assert(reid_embed(i ? engine : born_with_it, &frame, 1, found, &status, 1) == REID_OK);
        assert(status == REID_BOX_SUPPRESSED && !memcmp(found, zeros, sizeof zeros));
    }
    size_t rows;
    assert(reid_gallery_size(gallery, &rows) == REID_OK && rows == 0);
    reid_gallery_free(gallery);
    reid_engine_free(born_with_it);
}

static void mistakes_give_codes_and_messages(void) {
    ReidEngine *other = engine;
    ASSERT_FAILS(reid_engine_open(&(ReidOptions){.model_path = "nowhere"}, &other), REID_ERROR_IO, "nowhere: No");
    assert(other == NULL);
    ASSERT_FAILS(reid_engine_open(&(ReidOptions){.policy_path = "nowhere"}, &other), REID_ERROR_IO, "nowhere");
    ASSERT_FAILS(reid_engine_open(&(ReidOptions){.device = "cuda:99"}, &other), REID_ERROR_NO_CUDA, "CUDA");
    ASSERT_FAILS(reid_engine_open(NULL, &other), REID_ERROR_ARGUMENT, "`options` is NULL");

    float found[DIMENSION];
    ReidBoxStatus status;
    const ReidFrame good = frame_of(rgb, REID_FORMAT_RGB);
    ReidFrame frames[] = {frame_of(rgb, 0), frame_of(NULL, REID_FORMAT_RGB), good, good, good, good};
    frames[2].pitches[0] = 5, frames[3].height = SIZE_MAX;
    frames[4].domain = "attic", frames[5].memory = REID_MEMORY_GPU;
    const char *causes[] = {"`format` is 0", "`planes` is NULL", "pitch of 5", "`planes`", "attic", "GPU memory"};
    for (int i = 0; i < 6; ++i)
        ASSERT_FAILS(reid_embed(engine, frames + i, 1, found, &status, 1), REID_ERROR_ARGUMENT, causes[i]);
    ASSERT_FAILS(reid_embed(NULL, NULL, 0, NULL, NULL, 0), REID_ERROR_ARGUMENT, "`engine` is NULL");
    assert(reid_embed(engine, NULL, 0, NULL, NULL, 0) == REID_OK);
    reid_engine_free(NULL);
}

// Programs that were compiled against a released header pass this layout.
_Static_assert(sizeof(ReidOptions) == 7 * 8 && offsetof(ReidOptions, max_wait_microseconds) == 6 * 8, "released");

static void settings_are_taken_by_name(void) {
    const ReidOptions options = {.device = "cpu"};
    const ReidSetting settings[] = {{"verify", "false"}, {"verify", "no"}, {"colour", "red"}, {"verify", NULL}};
    const char *causes[] = {NULL, "is \"no\", not true or false", "no setting \"colour\"", "`value` is NULL"};
    ReidEngine *other;
    assert(reid_engine_open_with(&options, settings, 1, &other) == REID_OK);
    reid_engine_free(other);
    for (int i = 1; i < 4; ++i)
        ASSERT_FAILS(reid_engine_open_with(&options, settings + i, 1, &other), REID_ERROR_ARGUMENT, causes[i]);
    const ReidSetting precisions[] = {{"precision", "float"}, {"precision", "int8"}, {"precision", "int4"}};
    assert(reid_engine_open_with(&options, precisions, 1, &other) == REID_OK);
    reid_engine_free(other);
    ASSERT_FAILS(reid_engine_open_with(&options, precisions + 1, 1, &other), REID_ERROR_ARGUMENT, "no ranges for 8 bits");
    ASSERT_FAILS(reid_engine_open_with(&options, precisions + 2, 1, &other), REID_ERROR_ARGUMENT, "not a precision");
    ASSERT_FAILS(reid_engine_open_with(&options, NULL, 1, &other), REID_ERROR_ARGUMENT, "`settings` is NULL");
    assert(other == NULL);
}

// Only an engine that has been checked leaves a record in the cache, which starts empty.
static void the_check_of_a_gpu_can_be_turned_off(void) {
    for (int is_on = 0; is_on < 2 && getenv("REID_REQUIRE_CUDA"); ++is_on) {
        const ReidSetting verify = {"verify", is_on ? "true" : "false"};
        ReidEngine *gpu;
        assert(reid_engine_open_with(&(ReidOptions){.device = "cuda", .max_batch = 1}, &verify, 1, &gpu) == REID_OK);
        assert((access("cache/reid-engine", F_OK) == 0) == is_on);
        reid_engine_free(gpu);
    }
}

static void count_starts(int level, const char *message, void *count) {
    *(int *)count += level == 3 && strstr(message, "running on cpu");
}

int main(void) {
    static int starts;
    assert(reid_set_logger(count_starts, &starts) == REID_OK);
    assert(reid_engine_open(&(ReidOptions){.device = "cpu", .max_wait_microseconds = -1}, &engine) == REID_OK);
    assert(starts == 1 && reid_engine_dimension(engine) == DIMENSION);
    for (int i = 0; i < HEIGHT * PITCH; ++i) rgb[i / PITCH][i % PITCH] = i % PITCH % 3 * 80 + i / PITCH * 2;
    const ReidFrame frame = frame_of(rgb, REID_FORMAT_RGB);
    ReidBoxStatus status;
    assert(reid_embed(engine, &frame, 1, expected, &status, 1) == REID_OK);

    ReidCounters counters;
    assert(reid_engine_counters(engine, &counters) == REID_OK && counters.frames == 1 && counters.embedded == 1);
    assert(counters.total_delay > 0 && counters.total_delay < counters.elapsed);

    each_format_equals_its_twin();
    people_keep_their_ids();
    rows_are_found_by_camera_and_time_and_expire();
    a_person_is_enrolled_and_removed();
    an_onnx_file_opens_with_a_preset();
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; ++i)
        assert(!pthread_create(threads + i, NULL, a_ticket_gives_each_box_its_status, NULL));
    for (int i = 0; i < THREADS; ++i) assert(!pthread_join(threads[i], NULL));
    a_gallery_is_saved_and_searched();
    mistakes_give_codes_and_messages();
    settings_are_taken_by_name();
    the_check_of_a_gpu_can_be_turned_off();
    a_policy_reaches_embeddings_and_galleries();
    reid_engine_free(engine);
    return 0;
}

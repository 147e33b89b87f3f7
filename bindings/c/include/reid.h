/* reid-engine: person re-identification. Made by `make -C bindings header`; do not edit.
 *
 * - A pointer is NULL, or valid for what its type and comment say. A NULL that is not allowed is an error, not a crash.
 * - Text ends with a zero byte, and is UTF-8 unless it is a path.
 * - A handle is set to NULL if its call fails. Each is freed once, by its own function, when no thread is using it.
 *   Freeing NULL does nothing.
 * - No function prints, exits or unwinds.
 */

#ifndef REID_H
#define REID_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Red, green, blue, in one plane.
#define REID_FORMAT_RGB 1

// Blue, green, red, as OpenCV stores them.
#define REID_FORMAT_BGR 2

// Red, green, blue, and a byte that is ignored.
#define REID_FORMAT_RGBA 3

// Blue, green, red, and a byte that is ignored.
#define REID_FORMAT_BGRA 4

// A plane of Y, and a plane of U, V pairs at half the width and height, rounded up.
#define REID_FORMAT_NV12 5

// Planes of Y, U and V.
#define REID_FORMAT_I420 6

// Standard-definition video, and JPEG.
#define REID_MATRIX_BT601 1

// Most high-definition video.
#define REID_MATRIX_BT709 2

// Y from 16 to 235, as in most video.
#define REID_RANGE_LIMITED 1

// Y from 0 to 255, as in JPEG.
#define REID_RANGE_FULL 2

// Host memory.
#define REID_MEMORY_HOST 0

// Page-locked host memory, which a Jetson's GPU fetches itself.
#define REID_MEMORY_PINNED 1

// Memory of the engine's GPU, in the primary context that the CUDA runtime uses. It is read in place.
#define REID_MEMORY_GPU 2

// How a call ended. After anything but `REID_OK`, `reid_last_error` says why.
typedef enum ReidStatus {
  // It worked.
  REID_OK = 0,
  // A pointer, frame, option or domain cannot be used.
  REID_ERROR_ARGUMENT = 1,
  // A file could not be read or written.
  REID_ERROR_IO = 2,
  // A model, gallery or policy file is not valid.
  REID_ERROR_FORMAT = 3,
  // The forget policy is missing, or does not suit the model.
  REID_ERROR_POLICY = 4,
  // This build or machine cannot use the GPU that was asked for.
  REID_ERROR_NO_CUDA = 5,
  // The GPU, its driver or a thread failed.
  REID_ERROR_DEVICE = 6,
  // The queue had no room, and the call was not to wait.
  REID_ERROR_QUEUE_FULL = 7,
  // A bug in the library.
  REID_ERROR_INTERNAL = 8,
} ReidStatus;

// What became of a box. Its embedding is zeros unless this is `REID_BOX_OK`.
typedef enum ReidBoxStatus {
  // It has an embedding.
  REID_BOX_OK = 0,
  // It has no width or no height, once its edges are rounded.
  REID_BOX_EMPTY = 1,
  // Its width or height is negative.
  REID_BOX_INVERTED = 2,
  // An edge is NaN or infinite.
  REID_BOX_NOT_FINITE = 3,
  // None of it is in the frame.
  REID_BOX_OUTSIDE = 4,
  // It shows someone whom the policy forgets.
  REID_BOX_SUPPRESSED = 5,
  // A value in the network grew past what the device's numbers hold.
  REID_BOX_OVERFLOW = 6,
} ReidBoxStatus;

// A model on one device. Any number of threads may call it at once, and their boxes are gathered into batches.
typedef struct ReidEngine ReidEngine;

// Embeddings to search, each with a source: any text, such as a track's id. Any number of threads may use it at once.
// The people in its engine's policy are never found, added or saved.
typedef struct ReidGallery ReidGallery;

// Gives each of a tracker's tracks a lasting person id. Any number of threads may use it at once. The people in its
// engine's policy get no id and are never saved.
typedef struct ReidIdentities ReidIdentities;

// The result of a search.
typedef struct ReidMatches ReidMatches;

// A list of rows for each query.
typedef struct ReidRows ReidRows;

// The claim on a queued call's result. One thread at a time may use it.
typedef struct ReidTicket ReidTicket;

// A list of visits.
typedef struct ReidVisits ReidVisits;

// Which rows count. Zeros let all through. Times are in seconds since 1970, and leave out rows that have none.
typedef struct ReidFilter {
  const char *const *cameras;
  size_t camera_count;
  double from;
  double to;
} ReidFilter;

// What to look for. Start from zeros, and set `top`.
typedef struct ReidSearch {
  // The most results for each query. Of rows that have a track, only the best of each visit is given.
  size_t top;
  // It applies before the best are chosen.
  struct ReidFilter filter;
  // Results that are less similar are left out, unless this is 0.
  float min_similarity;
  // Whether the best thousand are put in order again by their k-reciprocal neighbours.
  bool rerank;
} ReidSearch;

// A row that was found or listed. A text that it lacks is NULL, a time 0, and a track -1.
typedef struct ReidRow {
  const char *source;
  // Its cosine with the query, or NaN if it was listed.
  float similarity;
  const char *camera;
  // When its picture was taken, in seconds since 1970.
  double time;
  // When its track began and ended, if it is one of a few rows that stand for all of it.
  double first;
  double last;
  int64_t track;
  // The file that holds it.
  const char *gallery;
} ReidRow;

// An engine's settings. Start from zeros, which give the defaults.
typedef struct ReidOptions {
  // A model file or an .onnx file, or NULL for the built-in starter model, whose training data is for research only.
  const char *model_path;
  // "cpu", "cuda", "cuda:N", or "auto" or NULL for GPU 0 if it works.
  const char *device;
  // A forget policy's file, or NULL. A model with adapters needs one.
  const char *policy_path;
  // How many boxes run together; 32 by default.
  size_t max_batch;
  // The CPU back end's threads; one for each core by default.
  size_t threads;
  // The queue takes no more calls while this many boxes wait in it; 1,024 by default.
  size_t max_queued;
  // The longest that a free engine waits for a batch to fill; 1,000 by default, and none if negative.
  int64_t max_wait_microseconds;
} ReidOptions;

// A setting that no struct has a field for. Each function that takes some lists their names. If a name is given twice,
// the last counts.
typedef struct ReidSetting {
  // A name that this library does not know is an error.
  const char *name;
  // As text.
  const char *value;
} ReidSetting;

// Counts since an engine was opened. The difference between two readings gives those of the time between them.
typedef struct ReidCounters {
  // The frames that were answered, with boxes or without.
  uint64_t frames;
  // The boxes that got an embedding.
  uint64_t embedded;
  // The boxes that showed someone whom the policy forgets.
  uint64_t suppressed;
  // The boxes that got no embedding for another reason.
  uint64_t failed;
  // The sum, over the frames, of the seconds from handing each in to its answer.
  double total_delay;
  // The longest of those times.
  double longest_delay;
  // The seconds since the engine was opened.
  double elapsed;
} ReidCounters;

// A detector's box, in pixels from the frame's top left corner, which is (0, 0). It is clipped to the frame.
typedef struct ReidBox {
  float left;
  float top;
  float right;
  float bottom;
} ReidBox;

// A picture, and the boxes to embed from it. Start from zeros.
typedef struct ReidFrame {
  // As many as the format has.
  const void *planes[3];
  // For each plane, the bytes from one row to the next.
  size_t pitches[3];
  size_t width;
  size_t height;
  // A `REID_FORMAT_`. There is no default.
  uint32_t format;
  // A `REID_MATRIX_`, for NV12 and I420. There is no default.
  uint32_t matrix;
  // A `REID_RANGE_`, for NV12 and I420. There is no default.
  uint32_t range;
  // A `REID_MEMORY_`.
  uint32_t memory;
  // For `REID_MEMORY_GPU`, the `cudaStream_t` or `CUstream` that writes the frame. Not `cudaStreamPerThread`.
  void *stream;
  const struct ReidBox *boxes;
  size_t box_count;
  // One of the model's domains or centred cameras, or NULL for the mean path.
  const char *domain;
} ReidFrame;

// A gallery row that a search found.
typedef struct ReidMatch {
  const char *source;
  // Its cosine with the query.
  float similarity;
} ReidMatch;

// One person in one frame.
typedef struct ReidSighting {
  // The tracker's id, or -1 if there is none.
  int64_t track;
  // `reid_engine_dimension` floats, or NULL if the box was not embedded or its status is not `REID_BOX_OK`.
  const float *embedding;
  // Its box, or NULL. That links it to earlier sightings if it has no id, and makes a measured threshold truer.
  const struct ReidBox *area;
  // Whether its status was `REID_BOX_SUPPRESSED`.
  bool is_suppressed;
} ReidSighting;

// Whom a sighting shows.
typedef struct ReidIdentity {
  // The tracker's id. A sighting that had none gets its track's from -2 downwards.
  int64_t track;
  // The person's id, or 0 while the track has too little evidence or if it is suppressed.
  uint64_t person;
  // Whether it shows someone whom the policy forgets.
  bool is_suppressed;
} ReidIdentity;

// A track that has ended, or the part of one that showed one person.
typedef struct ReidVisit {
  const char *camera;
  // The times of its first and last sightings.
  double first;
  double last;
  struct ReidIdentity identity;
} ReidVisit;

// Counts since the identities were opened.
typedef struct ReidIdentityStatistics {
  // The people who are remembered now.
  size_t people;
  // The tracks that go on now.
  size_t tracks;
  // The people who were given a new id.
  uint64_t new_people;
  // The visits that were given the id of an earlier one.
  uint64_t returns;
  // The times that a track began to show someone else.
  uint64_t splits;
  // The threshold in use, or NaN while it is still being measured.
  float threshold;
} ReidIdentityStatistics;

// Receives a message, on any thread. `level` is 1 for errors, 2 for warnings, 3 for information and 4 for detail.
typedef void (*ReidLogger)(int level, const char *message, void *context);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// As `reid_gallery_add`, for a row that has a `camera` (or NULL), a `time` (or 0) and a `track` (or -1).
enum ReidStatus reid_gallery_add_with(const struct ReidGallery *gallery,
                                      const char *source,
                                      const float *embedding,
                                      const char *camera,
                                      double time,
                                      int64_t track);

// As `reid_gallery_search`, among the rows that the search lets through.
enum ReidStatus reid_gallery_find(const struct ReidGallery *gallery,
                                  const float *queries,
                                  size_t query_count,
                                  const struct ReidSearch *search,
                                  struct ReidRows **rows);

// Lists the rows that `filter` lets through, or all if it is NULL, as those of query 0.
enum ReidStatus reid_gallery_rows(const struct ReidGallery *gallery,
                                  const struct ReidFilter *filter,
                                  struct ReidRows **rows);

// Removes the rows that `filter` (or NULL) lets through and that are from `before`, and gives how many there were. A row
// with no time counts from when it was first saved. The file does not change.
enum ReidStatus reid_gallery_expire(const struct ReidGallery *gallery,
                                    double before,
                                    const struct ReidFilter *filter,
                                    size_t *dropped);

// As `reid_gallery_find`, over the galleries in the folder at `path`, which are read one at a time. The people in the
// engine's policy are never found. It fails if any gallery does.
enum ReidStatus reid_archive_find(const struct ReidEngine *engine,
                                  const char *path,
                                  const float *queries,
                                  size_t query_count,
                                  const struct ReidSearch *search,
                                  struct ReidRows **rows);

// As `reid_gallery_expire`, but it rewrites the gallery at `path`, or those in that folder, each whole or not at all. If
// some fail, the others are still rewritten.
enum ReidStatus reid_archive_expire(const char *path,
                                    double before,
                                    const struct ReidFilter *filter,
                                    size_t *dropped);

// A query's row at `rank`, which is 0 for the best, or NULL if there is none. It is valid as long as `rows`.
const struct ReidRow *reid_rows_get(const struct ReidRows *rows, size_t query, size_t rank);

// Frees a list of rows.
void reid_rows_free(struct ReidRows *rows);

// Loads a model and starts its engine.
enum ReidStatus reid_engine_open(const struct ReidOptions *options, struct ReidEngine **engine);

// As `reid_engine_open`, with more settings:
//
// - "verify": "true", the default, or "false". It says whether an engine on a GPU first checks its kernels against the
//   CPU, and takes slower ones if they differ.
// - "precision": "auto", the default, "float" or "int8". With "auto", a model from `reid-engine quantize` runs in 8 bits
//   where that is faster.
// - "centre": if "false", a model's cameras' means are not subtracted. Otherwise, if it has any, every frame's `domain`
//   must name one of them.
// - "preset": how pictures were prepared for an .onnx model, by the names that `reid-engine convert --preset` takes.
// - "onnx_output": the embedding, in an .onnx model that has several outputs.
enum ReidStatus reid_engine_open_with(const struct ReidOptions *options,
                                      const struct ReidSetting *settings,
                                      size_t setting_count,
                                      struct ReidEngine **engine);

// Finishes the queued calls, and frees the engine. Its tickets and galleries stay valid.
void reid_engine_free(struct ReidEngine *engine);

// The number of floats in an embedding, or 0 for NULL.
size_t reid_engine_dimension(const struct ReidEngine *engine);

// The device that it took, such as "cuda:0 (Tesla T4)". It is valid as long as the engine.
const char *reid_engine_device(const struct ReidEngine *engine);

// Gives the engine's frames, boxes and delays, which are what `--log json` gives of a live run.
enum ReidStatus reid_engine_counters(const struct ReidEngine *engine, struct ReidCounters *counters);

// Swaps the forget policy, for the engine's galleries and identities too. Every call that has not finished when this
// returns runs under the new one. On an error the old policy stays in force.
enum ReidStatus reid_engine_set_policy(const struct ReidEngine *engine, const char *policy_path);

// Enrols the boxes of `frames` as one person in the policy at `policy_path`, which is made if need be, and puts that policy
// in force. `threshold` may be NULL if the policy has one, or the model stores one. Nobody else's threshold rises.
enum ReidStatus reid_engine_enrol(const struct ReidEngine *engine,
                                  const char *policy_path,
                                  const char *name,
                                  const struct ReidFrame *frames,
                                  size_t frame_count,
                                  const float *threshold);

// Removes a person from the policy at `policy_path`, and puts that policy in force.
enum ReidStatus reid_engine_remove_person(const struct ReidEngine *engine, const char *policy_path, const char *name);

// Embeds every box of every frame, and blocks until it is done. Each box has a status and a unit-length row of
// `reid_engine_dimension` floats, in order. `capacity` is how many boxes the two arrays have room for.
enum ReidStatus reid_embed(const struct ReidEngine *engine,
                           const struct ReidFrame *frames,
                           size_t frame_count,
                           float *embeddings,
                           enum ReidBoxStatus *statuses,
                           size_t capacity);

// Opens the gallery file at `path`, or an empty gallery if that is NULL. It is searched on the engine's device.
enum ReidStatus reid_gallery_open(const struct ReidEngine *engine, const char *path, struct ReidGallery **gallery);

// Frees a gallery, without saving it.
void reid_gallery_free(struct ReidGallery *gallery);

// Gives the number of rows that a search can find.
enum ReidStatus reid_gallery_size(const struct ReidGallery *gallery, size_t *rows);

// Adds one unit-length embedding of `reid_engine_dimension` floats. Many rows may share a source.
enum ReidStatus reid_gallery_add(const struct ReidGallery *gallery, const char *source, const float *embedding);

// Removes every row with this source, if there is any.
enum ReidStatus reid_gallery_remove(const struct ReidGallery *gallery, const char *source);

// Writes the gallery, whole or not at all.
enum ReidStatus reid_gallery_save(const struct ReidGallery *gallery, const char *path);

// Finds the `top` most similar rows, exactly, for each of the embeddings that follow each other in `queries`.
enum ReidStatus reid_gallery_search(const struct ReidGallery *gallery,
                                    const float *queries,
                                    size_t query_count,
                                    size_t top,
                                    struct ReidMatches **matches);

// A query's match at `rank`, which is 0 for the best, or NULL if there is none. It is valid as long as `matches`.
const struct ReidMatch *reid_matches_get(const struct ReidMatches *matches, size_t query, size_t rank);

// Frees the result of a search.
void reid_matches_free(struct ReidMatches *matches);

// Starts with the people that `reid_identities_save` wrote at `path`, or with nobody if that is NULL. The settings are:
//
// - "threshold": the similarity that one pair of strangers in a thousand reaches. By default it is the one that a centred
//   model stores, or it is measured from tracks that are in view together, and nobody is matched until then.
// - "evidence": how many embeddings a track needs before it is matched; 10 by default.
// - "forget_after": the seconds after which someone who has not been seen is forgotten; 86400 by default.
// - "max_people": past this many, those who were seen longest ago are forgotten; 10000 by default.
// - "track_timeout": the seconds without a sighting after which a track ends; 5 by default.
// - "hindsight": if "true", no track is given a person until `reid_identities_settle`, which is more often right.
enum ReidStatus reid_identities_open(const struct ReidEngine *engine,
                                     const char *path,
                                     const struct ReidSetting *settings,
                                     size_t setting_count,
                                     struct ReidIdentities **identities);

// Frees the identities, without saving them.
void reid_identities_free(struct ReidIdentities *identities);

// Takes everyone in one frame of a camera, and fills `found` with whom each shows. Call it for empty frames too. `time`
// is in seconds since 1970.
enum ReidStatus reid_identities_update(const struct ReidIdentities *identities,
                                       const char *camera,
                                       double time,
                                       const struct ReidSighting *sightings,
                                       size_t count,
                                       struct ReidIdentity *found);

// Gives the visits that have ended and been decided since the last call. Only the latest 50,000 are kept for it.
enum ReidStatus reid_identities_take_visits(const struct ReidIdentities *identities, struct ReidVisits **visits);

// Ends every track, gives a person to those that have none, and then does what `reid_identities_take_visits` does.
enum ReidStatus reid_identities_settle(const struct ReidIdentities *identities, struct ReidVisits **visits);

// The visit at `index`, or NULL past the last. It is valid as long as `visits`.
const struct ReidVisit *reid_visits_get(const struct ReidVisits *visits, size_t index);

// Frees a list of visits.
void reid_visits_free(struct ReidVisits *visits);

// Writes the people, whole or not at all. Whoever opens the file skips the next `reserved_ids`, so that none which is
// given before the next save is given again after a crash. It is 0 for the last save of a run.
enum ReidStatus reid_identities_save(const struct ReidIdentities *identities, const char *path, uint32_t reserved_ids);

// Gives what the identities have done, and how much they hold.
enum ReidStatus reid_identities_statistics(const struct ReidIdentities *identities,
                                           struct ReidIdentityStatistics *statistics);

// Sets where messages go, once for the life of the process. Until then they are discarded.
enum ReidStatus reid_set_logger(ReidLogger logger, void *context);

// Why this thread's last failed call failed, or "". It is valid until the thread's next failure.
const char *reid_last_error(void);

// The library's version, such as "0.1.0".
const char *reid_version(void);

// Queues what `reid_embed` would run. If the queue is full it waits for room, or fails with `REID_ERROR_QUEUE_FULL`.
//
// Frames in host memory can be reused at once. Frames on the GPU, and their streams, must stay as they are until the
// ticket is collected or freed.
enum ReidStatus reid_submit(const struct ReidEngine *engine,
                            const struct ReidFrame *frames,
                            size_t frame_count,
                            bool wait_for_room,
                            struct ReidTicket **ticket);

// Whether `reid_ticket_collect` would return at once, after waiting up to `microseconds` for that.
bool reid_ticket_is_ready(struct ReidTicket *ticket, uint64_t microseconds);

// Blocks until the call has run, and gives its results as `reid_embed` does, once. The ticket must still be freed.
enum ReidStatus reid_ticket_collect(struct ReidTicket *ticket,
                                    float *embeddings,
                                    enum ReidBoxStatus *statuses,
                                    size_t capacity);

// Frees a ticket, collected or not. If a frame is on the GPU, it first waits until the frame has been read.
void reid_ticket_free(struct ReidTicket *ticket);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* REID_H */

// An 8-bit copy of a map whose own kernel cannot round it. A thread takes one chunk of image blockIdx.y.
#include "primitives/levels.cuh"

HOST_VISIBLE struct RoundArgs {
    const half* input;
    half* output;
    Levels levels;
    int64_t len;
};

extern "C" __global__ void round_map(RoundArgs args) {
    ptx::await_inputs();
    const int in_image = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK, index = blockIdx.y * args.len + in_image;
    if (in_image < args.len) store_bytes(args.output, index, args.levels.round(load_chunk(args.input + index)));
}

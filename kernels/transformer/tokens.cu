// Into and out of a transformer's token sequence. A thread takes one chunk of image blockIdx.y.
#include "primitives/chunk.cuh"

HOST_VISIBLE struct TokensArgs {
    const half* patches;
    // The position embeddings, with the leading tokens already added to theirs.
    const float* offsets;
    // [domain row][channel]
    const float* domain_offsets;
    const int* domain_rows;
    half* output;
    int tokens, channels;
    // How many tokens come before the patches, and how many take their domain's offset.
    int leading, offset_tokens;
};

extern "C" __global__ void tokens(TokensArgs args) {
    ptx::await_inputs();
    const int index = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK, size = args.tokens * args.channels;
    if (index >= size) return;
    Chunk x = load_chunk(args.offsets + index);
    const auto add = [&](const Chunk& term) {
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) x[i] += term[i];
    };
    const int leading = args.leading * args.channels;
    if (index >= leading) add(load_chunk(args.patches + blockIdx.y * (size - leading) + index - leading));
    if (index < args.offset_tokens * args.channels)
        add(load_chunk(args.domain_offsets + args.domain_rows[blockIdx.y] * args.channels + index % args.channels));
    store_chunk(args.output + blockIdx.y * size + index, x);
}

HOST_VISIBLE struct SelectArgs {
    const half* input;
    const int* selection;
    void* output;
    int tokens, channels;
    int selected, is_output_fp16;
};

extern "C" __global__ void select_tokens(SelectArgs args) {
    ptx::await_inputs();
    const int within = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK, size = args.selected * args.channels;
    if (within >= size) return;
    const int token = blockIdx.y * args.tokens + args.selection[within / args.channels];
    const Chunk x = load_chunk(args.input + token * args.channels + within % args.channels);
    if (args.is_output_fp16) {
        store_chunk(static_cast<half*>(args.output) + blockIdx.y * size + within, x);
    } else {
        store_chunk(static_cast<float*>(args.output) + blockIdx.y * size + within, x);
    }
}

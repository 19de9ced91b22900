// A few tokens times NVFP4 weights that stay packed, dense or by expert.
//
// A program computes outᵀ = W·Xᵀ for 64 weight rows and TOKENS tokens. It decodes the weights into wgmma's
// register operand, and sums over ascending K in one chain: the same bits as gemm.py gives on expanded weights.
//
// Splitting K would change those bits, but decoding takes longer than multiplying. So GROUPS warpgroups decode
// stages of K side by side, and pass the running sums from one to the next.
//
// The host defines TOKENS, GROUPS, SLOTS, IS_FP8 and WGMMA(sums, fragment, descriptor).

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int DEPTH = 256;  // of one stage
constexpr int X_ITEM = IS_FP8 ? 1 : 2;
constexpr int X_CHUNKS = DEPTH * X_ITEM / 16, STEPS = X_CHUNKS / 2;

// Chunks of 16 bytes. A warp fetches and decodes its own 16 rows.
struct WarpStage {
    uint4 codes[16 * 8], scales[16];
};

struct Shared {
    uint2 table[128];
    // wgmma's unswizzled layout: [group of 8 tokens][chunk][token], padded so that a token's chunks lie in different
    // banks. Other warps may still read the last stage's.
    uint4 tokens[GROUPS][2][TOKENS / 8][X_CHUNKS][9];
    WarpStage weights[GROUPS * 4][SLOTS];
    float factors[TOKENS];
    float4 sums[GROUPS > 1 ? TOKENS / 8 * 128 : 1];
};

__device__ __forceinline__ void copy_async(u32 target, const char* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source));
}

__device__ __forceinline__ void prefetch(const char* source, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

__device__ __forceinline__ u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

__device__ __forceinline__ float round_bf16(float x, unsigned short& bits) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return __uint_as_float(u32(bits) << 16);
}

// Chunks are swizzled by their row, so that eight rows never share a bank.
__device__ __forceinline__ int code_index(int row, int chunk) { return row * 8 + (chunk ^ (row & 7)); }

// The table's entry for one of a word's four scale bytes. A dot product finds its offset in one instruction.
__device__ __forceinline__ uint2 table_entry(const Shared& shared, u32 scales, int byte) {
    return *(const uint2*)((const char*)shared.table + __dp4a(scales, 8u << 8 * byte, 0u));
}

// FP8: a thread takes eight neighbouring codes, which share a scale, and looks them up among that scale's eight
// products. That reorders the 32 terms of one wgmma step, whose sum does not depend on their order.
__device__ __forceinline__ void decode_fp8(u32 (&fragments)[STEPS][4], const WarpStage& stage, const Shared& shared) {
    const int lane = threadIdx.x & 31;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
        const uint4 bytes = stage.scales[8 * lower + lane / 4];
        const u32 scales[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
        for (int first = 0; first < 8; first += 4) {
            const u32 at = __cvta_generic_to_shared(stage.codes + code_index(8 * lower + (lane & 7), first + lane / 8));
            u32 words[4];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at));
#pragma unroll
            for (int step = first; step < first + 4; ++step) {
                const u32 word = words[step - first], sizes = word & 0x77777777;
                const uint2 products = table_entry(shared, scales[step / 2], step % 2 * 2 + (lane >> 1 & 1));
                fragments[step][lower] = permute(products.x, products.y, sizes) | (permute(word << 4, word, 0x5140) & 0x80808080);
                fragments[step][lower + 2] = permute(products.x, products.y, sizes >> 16) | (permute(word << 4, word, 0x7362) & 0x80808080);
            }
        }
    }
}

// BF16: with its sign at bit 15 and its other bits at 8..6, a code is its value times 2^-126. The table holds
// scale * 2^119, and the epilogue restores the last 2^7.
__device__ __forceinline__ void decode_bf16(u32 (&fragments)[STEPS][4], const WarpStage& stage, const Shared& shared) {
    const int lane = threadIdx.x & 31;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
        const uint4 bytes = stage.scales[8 * lower + lane / 4];
        const u32 scales[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
        for (int chunk = 0; chunk < STEPS / 2; ++chunk) {
            const uint4 codes = stage.codes[code_index(8 * lower + lane / 4, chunk)];
            const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
            for (int word = 0; word < 4; ++word) {
                const int step = 2 * chunk + word / 2;
                const u32 scale = table_entry(shared, scales[step / 4], step % 4).x;
                const u32 nibbles = permute(words[word], 0, 0x4440 + (lane & 3)) * 0x1001 & 0x000f000f;
                asm("mul.rn.bf16x2 %0, %1, %2;"
                    : "=r"(fragments[step][lower + word % 2 * 2]) : "r"(nibbles * 0x1040 & 0x81c081c0), "r"(scale));
            }
        }
    }
}

// For FP8 a chunk takes every other word of its step's 32 bytes, to match the weights' order.
__device__ __forceinline__ void store_tokens(uint4 (&target)[TOKENS / 8][X_CHUNKS][9], const uint4 (&held)[TOKENS / 8][X_ITEM]) {
    const int token = threadIdx.x / 16 & 7, chunk = threadIdx.x & 15;
#pragma unroll
    for (int eight = 0; eight < TOKENS / 8; ++eight) {
#pragma unroll
        for (int part = 0; part < X_ITEM; ++part) {
            const uint4 words = held[eight][part];
            if (IS_FP8) {
                ((uint2*)&target[eight][chunk & ~1][token])[chunk & 1] = make_uint2(words.x, words.z);
                ((uint2*)&target[eight][chunk | 1][token])[chunk & 1] = make_uint2(words.y, words.w);
            } else {
                target[eight][16 * part + chunk][token] = words;
            }
        }
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits for the group's own tokens too.
__device__ __forceinline__ void receive_sums(float (&sums)[TOKENS / 2], const Shared& shared, int stage, int group) {
    if (GROUPS == 1 || stage == 0) {
        asm volatile("bar.sync %0, 128;" ::"n"(GROUPS == 1 ? 0 : GROUPS + 1) : "memory");
        return;
    }
    asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i += 4) {
        const float4 four = shared.sums[i * 32 + (threadIdx.x & 127)];
        sums[i] = four.x, sums[i + 1] = four.y, sums[i + 2] = four.z, sums[i + 3] = four.w;
    }
}

__device__ __forceinline__ void send_sums(const float (&sums)[TOKENS / 2], Shared& shared, int group) {
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i += 4)
        shared.sums[i * 32 + (threadIdx.x & 127)] = make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % GROUPS) : "memory");
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS) packed_gemm(
    const char* x, const float* x_scales, const char* codes, const char* block_scales, const float* weight_scales,
    const uint2* scale_table, const float* bias, const int* counts, const int* gather, unsigned short* out,
    int rows, int columns, int depth, int prefetched_depth) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *(Shared*)memory;
    const int lane = threadIdx.x & 31, warp = threadIdx.x / 32 & 3, expert = counts ? blockIdx.y : 0;
    const int group = GROUPS > 1 ? __shfl_sync(0xffffffff, threadIdx.x / 128, 0) : 0;
    const long long first_row = (long long)expert * columns + blockIdx.x * 64;
    // The kernel before may still be running, and even writing these weights. L2 stays true to it.
    if (prefetched_depth && blockIdx.y == 0 && lane < 16 / GROUPS) {
        if (threadIdx.x == 0) prefetch(block_scales + first_row * (depth / 16), 64 * (depth / 16));
        prefetch(codes + (first_row + threadIdx.x / 32 * (16 / GROUPS) + lane) * (depth / 2), prefetched_depth / 2);
    }
    if (group == 0) shared.table[threadIdx.x] = scale_table[threadIdx.x];
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");

    int begin = blockIdx.y * TOKENS, end = min(begin + TOKENS, rows);
    if (counts) {
        int earlier = 0;
        const int count = counts[expert];
#pragma unroll 4
        for (int other = lane; other < expert; other += 32) earlier += counts[other];
        begin = __reduce_add_sync(0xffffffff, earlier), end = min(begin + count, rows);
    }
    const char* my_codes = codes + (first_row + 16 * warp + lane / 8) * (depth / 2) + lane % 8 * 16;
    const char* my_scales = block_scales + (first_row + 16 * warp + lane % 16) * (depth / 16);
    const int stages = depth / DEPTH;
    WarpStage* ring = shared.weights[threadIdx.x / 32];
    u32 to_codes = __cvta_generic_to_shared(ring->codes + code_index(lane / 8, lane % 8));
    u32 to_scales = __cvta_generic_to_shared(ring->scales + lane);
    // Left alone, the compiler works these out anew for every stage.
    asm volatile("" : "+l"(my_codes), "+l"(my_scales), "+r"(to_codes), "+r"(to_scales));
    const auto fetch_weights = [&](u32 stage, int slot) {
        if (stage < stages) {
#pragma unroll
            for (int part = 0; part < 4; ++part)
                copy_async((to_codes ^ part % 2 * 64) + part * 512 + slot * sizeof(WarpStage), my_codes + (part * 2 * depth + stage * 128));
            if (lane < 16) copy_async(to_scales + slot * sizeof(WarpStage), my_scales + stage * 16);
        }
        asm volatile("cp.async.commit_group;");
    };

    for (int first = begin; first < end; first += TOKENS) {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) fetch_weights(group + slot * GROUPS, slot);
        // Past the end the last token repeats.
        const auto source = [&](int token) { return gather ? gather[min(first + token, end - 1)] : min(first + token, end - 1); };
        const uint4* tokens[TOKENS / 8];
#pragma unroll
        for (int eight = 0; eight < TOKENS / 8; ++eight) {
            tokens[eight] = (const uint4*)(x + (long long)source(8 * eight + (threadIdx.x / 16 & 7)) * depth * X_ITEM) + (threadIdx.x & 15);
            asm volatile("" : "+l"(tokens[eight]));
        }
        uint4 held[TOKENS / 8][X_ITEM];
        const auto fetch_tokens = [&](int stage) {
#pragma unroll
            for (int i = 0; i < TOKENS / 8 * X_ITEM; ++i)
                held[i / X_ITEM][i % X_ITEM] = __ldcg(tokens[i / X_ITEM] + min(stage, stages - 1) * X_CHUNKS + i % X_ITEM * 16);
        };
        fetch_tokens(group);
        if (threadIdx.x < TOKENS)
            shared.factors[threadIdx.x] = __fmul_rn(x_scales ? x_scales[source(threadIdx.x)] : 1.0f, weight_scales[expert]);
        __syncthreads();

        float sums[TOKENS / 2] = {};
        for (int stage = group, slot = 0; stage < stages; stage += GROUPS, slot = slot + 1 == SLOTS ? 0 : slot + 1) {
            asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 1) : "memory");
            __syncwarp();
            u32 fragments[STEPS][4];
            if (IS_FP8) decode_fp8(fragments, ring[slot], shared);
            else decode_bf16(fragments, ring[slot], shared);
#pragma unroll
            for (int i = 0; i < 4 * STEPS; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
            auto& stored = shared.tokens[group][stage / GROUPS & 1];
            store_tokens(stored, held);
            __syncwarp();
            fetch_weights(stage + SLOTS * GROUPS, slot);
            fetch_tokens(stage + GROUPS);
            // Start, then the strides between chunks and between groups of tokens, in units of 16 bytes.
            const u64 descriptor = (__cvta_generic_to_shared(stored) & 0x3ffff) / 16 | u64(9) << 16 | u64(X_CHUNKS * 9) << 32;
            receive_sums(sums, shared, stage, group);
#pragma unroll
            for (int i = 0; i < TOKENS / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
            for (int step = 0; step < STEPS; ++step) WGMMA(sums, fragments[step], descriptor + 18 * step);
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
            for (int i = 0; i < TOKENS / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
            if (GROUPS > 1 && stage + 1 < stages) send_sums(sums, shared, group);
        }
        if (group == (stages - 1) % GROUPS) {
#pragma unroll
            for (int i = 0; i < TOKENS / 2; ++i) {
                const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
                const int column = blockIdx.x * 64 + warp * 16 + lane / 4 + i / 2 % 2 * 8;
                unsigned short bits;
                float result = __fmul_rn(__fmul_rn(sums[i], IS_FP8 ? 1.0f : 128.0f), shared.factors[token]);
                if (bias) result = __fadd_rn(result, round_bf16(bias[column], bits));
                round_bf16(result, bits);
                if (first + token < end) out[(long long)(first + token) * columns + column] = bits;
            }
        }
        __syncthreads();
    }
}

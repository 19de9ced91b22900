// A few tokens times NVFP4 weights that stay packed, dense or by expert.
//
// One warpgroup computes outᵀ = W·Xᵀ for 64 weight rows and TOKENS tokens. It decodes the weights into wgmma's
// register operand, and sums over ascending K in one chain: the same bits as gemm.py gives on expanded weights.
//
// The host defines TOKENS, STAGES, IS_FP8 and WGMMA(sums, fragment, descriptor).

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int DEPTH = 256;  // of one pipeline stage
constexpr int X_ITEM = IS_FP8 ? 1 : 2;
constexpr int X_CHUNKS = DEPTH * X_ITEM / 16;
constexpr int CODE_BYTES = 64 * DEPTH / 2, SCALE_BYTES = 64 * DEPTH / 16, X_BYTES = TOKENS * DEPTH * X_ITEM;
constexpr int STAGE_BYTES = CODE_BYTES + SCALE_BYTES + X_BYTES;
constexpr int TABLE_BYTES = 1024;
// A stage is multiplied in two halves, so that one is decoded while the tensor cores read the other.
constexpr int HALF_STEPS = X_CHUNKS / 4;

template <int BYTES>
__device__ __forceinline__ void copy_async(u32 target, const char* source) {
    if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source));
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

// Chunks of 16 bytes are swizzled by their row, so that eight rows never share a bank.
__device__ __forceinline__ int code_offset(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

// FP8: a thread takes eight neighbouring codes, which share a scale, and looks them up among that scale's eight
// products. That reorders the 32 terms of one wgmma step, whose sum does not depend on their order.
__device__ __forceinline__ void decode_fp8(u32 (&fragments)[HALF_STEPS][4], const char* stage, const uint2* table, int half) {
    const int lane = threadIdx.x & 31, first_row = threadIdx.x / 32 * 16;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
        const int row = first_row + 8 * lower;
        const u32 at = __cvta_generic_to_shared(stage + code_offset(row + (lane & 7), 4 * half + lane / 8));
        u32 words[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at));
        const uint2 scales = *(const uint2*)(stage + CODE_BYTES + (row + lane / 4) * 16 + 8 * half);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            const u32 word = words[step], sizes = word & 0x77777777;
            const uint2 products = table[permute(step < 2 ? scales.x : scales.y, 0, 0x4440 + step % 2 * 2 + (lane >> 1 & 1))];
            fragments[step][lower] = permute(products.x, products.y, sizes) | (permute(word << 4, word, 0x5140) & 0x80808080);
            fragments[step][lower + 2] = permute(products.x, products.y, sizes >> 16) | (permute(word << 4, word, 0x7362) & 0x80808080);
        }
    }
}

// BF16: with its sign at bit 15 and its other bits at 8..6, a code is its value times 2^-126. The table holds
// scale * 2^119, and the epilogue restores the last 2^7.
__device__ __forceinline__ void decode_bf16(u32 (&fragments)[HALF_STEPS][4], const char* stage, const uint2* table, int half) {
    const int lane = threadIdx.x & 31;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
        const int row = threadIdx.x / 32 * 16 + 8 * lower + lane / 4;
        const uint2 scales = *(const uint2*)(stage + CODE_BYTES + row * 16 + 8 * half);
#pragma unroll
        for (int chunk = 0; chunk < HALF_STEPS / 2; ++chunk) {
            const uint4 codes = *(const uint4*)(stage + code_offset(row, 4 * half + chunk));
            const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
            for (int word = 0; word < 4; ++word) {
                const int step = 2 * chunk + word / 2;
                const u32 scale = table[permute(step < 4 ? scales.x : scales.y, 0, 0x4440 + step % 4)].x;
                const u32 nibbles = permute(words[word], 0, 0x4440 + (lane & 3)) * 0x1001 & 0x000f000f;
                asm("mul.rn.bf16x2 %0, %1, %2;"
                    : "=r"(fragments[step][lower + word % 2 * 2]) : "r"(nibbles * 0x1040 & 0x81c081c0), "r"(scale));
            }
        }
    }
}

// Tokens lie in wgmma's unswizzled layout: [group of 8 tokens][chunk][token][16 bytes]. For FP8 a chunk takes
// every other word of its 32 bytes, to match the weights' order.
__device__ __forceinline__ void copy_tokens(u32 target, const char* const (&tokens)[TOKENS / 8], int offset) {
    const int lane = threadIdx.x & 31, warp = threadIdx.x / 32;
#pragma unroll
    for (int group = 0; group < TOKENS / 8; ++group) {
        if (tokens[group] == nullptr) continue;
        const u32 at = target + group * X_CHUNKS * 128 + (lane & 7) * 16;
#pragma unroll
        for (int part = 0; part < (IS_FP8 ? 4 : 2); ++part) {
            const int chunk = IS_FP8 ? 4 * part + warp : 16 * part + 4 * warp + lane / 8;
            if (IS_FP8) copy_async<4>(at + chunk * 128 + lane / 8 * 4, tokens[group] + offset + chunk / 2 * 32 + lane / 8 * 8 + chunk % 2 * 4);
            else copy_async<16>(at + chunk * 128, tokens[group] + offset + chunk * 16);
        }
    }
}

extern "C" __global__ void __launch_bounds__(128) packed_gemm(
    const char* x, const float* x_scales, const char* codes, const char* block_scales, const float* weight_scales,
    const uint2* scale_table, const float* bias, const int* counts, const int* gather, unsigned short* out,
    int rows, int columns, int depth) {
    extern __shared__ __align__(128) char shared[];
    const int lane = threadIdx.x & 31, expert = counts ? blockIdx.y : 0;
    const uint2 table_entry = scale_table[threadIdx.x];
    int begin = blockIdx.y * TOKENS, end = min(begin + TOKENS, rows);
    if (counts) {
        int earlier = 0;
        const int count = counts[expert];
#pragma unroll 4
        for (int other = lane; other < expert; other += 32) earlier += counts[other];
        begin = __reduce_add_sync(0xffffffff, earlier), end = min(begin + count, rows);
    }
    const uint2* table = (const uint2*)shared;
    ((uint2*)shared)[threadIdx.x] = table_entry;
    const u32 ring = __cvta_generic_to_shared(shared) + TABLE_BYTES;
    const long long first_row = (long long)expert * columns + blockIdx.x * 64;
    const char* my_codes = codes + (first_row + threadIdx.x / 8) * (depth / 2) + threadIdx.x % 8 * 16;
    const char* my_scales = block_scales + (first_row + threadIdx.x % 64) * (depth / 16);
    const int stages = depth / DEPTH;

    for (int first = begin; first < end; first += TOKENS) {
        const char* tokens[TOKENS / 8];
#pragma unroll
        for (int group = 0; group < TOKENS / 8; ++group) {
            const int row = first + 8 * group + (lane & 7);
            tokens[group] = row < end ? x + (long long)(gather ? gather[row] : row) * depth * X_ITEM : nullptr;
        }
        const auto fetch = [&](int stage, int slot) {
            if (stage < stages) {
                const u32 at = ring + slot * STAGE_BYTES;
#pragma unroll
                for (int part = 0; part < 4; ++part)
                    copy_async<16>(at + code_offset(16 * part + threadIdx.x / 8, threadIdx.x % 8), my_codes + part * 8 * depth + stage * 128);
                if (threadIdx.x < 64) copy_async<16>(at + CODE_BYTES + threadIdx.x * 16, my_scales + stage * 16);
                copy_tokens(at + CODE_BYTES + SCALE_BYTES, tokens, stage * DEPTH * X_ITEM);
            }
            asm volatile("cp.async.commit_group;");
        };
#pragma unroll
        for (int stage = 0; stage < STAGES - 2; ++stage) fetch(stage, stage);

        float sums[TOKENS / 2] = {};
        u32 fragments[2][HALF_STEPS][4];
        for (int stage = 0, slot = 0; stage < stages; ++stage, slot = slot + 1 == STAGES ? 0 : slot + 1) {
            asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" ::"n"(STAGES - 3) : "memory");
            __syncthreads();
            // The tensor cores may still be reading the last stage, but not the one before it.
            fetch(stage + STAGES - 2, slot < 2 ? slot + STAGES - 2 : slot - 2);
            const char* current = shared + TABLE_BYTES + slot * STAGE_BYTES;
            const u32 token_start = ring + slot * STAGE_BYTES + CODE_BYTES + SCALE_BYTES;
            // Start, then the strides between chunks and between groups of tokens, in units of 16 bytes.
            const u64 descriptor = (token_start & 0x3ffff) / 16 | u64(8) << 16 | u64(X_CHUNKS * 8) << 32;
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (IS_FP8) decode_fp8(fragments[half], current, table, half);
                else decode_bf16(fragments[half], current, table, half);
#pragma unroll
                for (int i = 0; i < 4 * HALF_STEPS; ++i) asm volatile("" : "+r"(fragments[half][i / 4][i % 4]));
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
                for (int step = 0; step < HALF_STEPS; ++step)
                    WGMMA(sums, fragments[half][step], descriptor + 16 * (half * HALF_STEPS + step));
                asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
            }
        }
        float factors[TOKENS / 4];
#pragma unroll
        for (int i = 0; i < TOKENS / 4; ++i) {
            const int row = min(first + i / 2 * 8 + lane % 4 * 2 + i % 2, end - 1);
            factors[i] = __fmul_rn(x_scales ? x_scales[gather ? gather[row] : row] : 1.0f, weight_scales[expert]);
        }
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
        for (int i = 0; i < TOKENS / 2; ++i) {
            asm volatile("" : "+f"(sums[i])::"memory");
            const int row = first + i / 4 * 8 + lane % 4 * 2 + i % 2;
            const int column = blockIdx.x * 64 + threadIdx.x / 32 * 16 + lane / 4 + i / 2 % 2 * 8;
            unsigned short bits;
            float result = __fmul_rn(__fmul_rn(sums[i], IS_FP8 ? 1.0f : 128.0f), factors[i / 4 * 2 + i % 2]);
            if (bias) result = __fadd_rn(result, round_bf16(bias[column], bits));
            round_bf16(result, bits);
            if (row < end) out[(long long)row * columns + column] = bits;
        }
        __syncthreads();
    }
}

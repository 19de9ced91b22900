// Attention of one new token over the paged cache. It repeats kernels/decoding.py operation for operation, but
// takes less time for a tile, which is what few sequences wait for.
//
// For a tile of 64 keys, each of four warps scores 16 keys, and then sums a quarter of the values' channels.
// A row of the cache is 16-bit words, and word c holds the channels c, c + WORDS, ... of PARTS parts.
//
// The host defines DIM, QUERY_HEADS, KV_HEADS, PARTS, PAGE_ROWS, WIDE, SPAN, SLOTS and SCORE_FACTOR.

typedef unsigned int u32;

constexpr int TILE = 64, PAGE = 16, GROUP = QUERY_HEADS / KV_HEADS;
constexpr int WORDS = DIM / PARTS, CHUNKS = WORDS / 8;  // of 16 bytes
constexpr int PLANES = PARTS == 4 ? 1 + DIM / 64 : PARTS - 1;  // of scales: the outer one, then the blocks'
constexpr int OCTETS = DIM / 32;  // runs of eight channels that a warp sums
constexpr float NO_SCORE = -0x1p126f;

// Keys, then values.
struct Tile {
    uint4 rows[2][TILE * CHUNKS];
    u32 scales[2][PLANES ? PLANES : 1][TILE];
};

struct Shared {
    Tile tiles[SLOTS];
    float scores[2][8][TILE + 8];
    unsigned short wide[2][4][DIM];
    int arrived;
};

// In mma's layout: a thread has two heads, and one channel of each octet.
struct __align__(16) State {
    float top[2], total[2], sums[OCTETS][2];
};

__device__ __forceinline__ u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Chunks are swizzled by their row, so that eight rows never share a bank.
__device__ __forceinline__ int chunk_index(int row, int chunk) {
    return row * CHUNKS + (chunk ^ (CHUNKS < 8 ? row * CHUNKS / 8 % CHUNKS : row % 8));
}

__device__ __forceinline__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ u32 to_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

__device__ __forceinline__ u32 times(u32 pair, u32 factors) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
}

__device__ __forceinline__ void multiply_add(float (&upper)[2], float (&lower)[2], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// kernels/cache_reading.py explains the next three.
__device__ __forceinline__ u32 widened(u32 words, int part) {
    return times((part ? words >> 4 : words << 4) & 0x07f007f0 | (part ? words : words << 8) & 0x80008000, 0x7b807b80);
}

__device__ __forceinline__ u32 block_factors(u32 bytes, int part) {
    u32 factors;
    asm("lop3.b32 %0, %1, 0x1fe01fe0, 0x60006000, 0xea;" : "=r"(factors) : "r"(part % 2 ? bytes >> 3 : bytes << 5));
    return factors;
}

// One product moves a code's sign to bit 15, and its other bits to 8..6.
__device__ __forceinline__ u32 decoded(u32 words, int part, u32 factors) {
    if (PARTS < 4) return PARTS == 1 ? words : widened(words, part);
    const u32 codes = words >> part / 2 * 8 & (part % 2 ? 0x00f000f0 : 0x000f000f);
    return times(codes * (part % 2 ? 0x104 : 0x1040) & 0x81c081c0, factors);
}

__device__ __forceinline__ u32 doubled_half(u32 pair, bool is_high) {
    if (is_high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
}

template <bool HAS_WIDE>
__device__ __forceinline__ void score(float (&out)[8][TILE + 8], const Tile& tile, const u32 (&queries)[DIM / 16][2],
                                      const Shared& shared, int visible) {
    const int lane = threadIdx.x & 31, warp = threadIdx.x / 32, key = 16 * warp + lane / 4;
    u32 words[CHUNKS / 2][4];
#pragma unroll
    for (int block = 0; block < CHUNKS / 2; ++block)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[block][0]), "=r"(words[block][1]), "=r"(words[block][2]), "=r"(words[block][3])
                     : "r"(address(tile.rows[0] + chunk_index(16 * warp + lane % 16, 2 * block + lane / 16))));
    float scores[2][2] = {};
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
        const int part = step / (CHUNKS / 2), block = step % (CHUNKS / 2);
        u32 keys[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 bytes = PARTS == 4 ? tile.scales[0][(1 + block) * (PARTS == 4)][key + i % 2 * 8] : 0;
            keys[i] = decoded(words[block][i], part, doubled_half(block_factors(bytes, part), part / 2));
            if (HAS_WIDE && i % 2 == 0 && key < WIDE) keys[i] = *(const u32*)&shared.wide[0][key][16 * step + 4 * i + lane % 4 * 2];
        }
        multiply_add(scores[0], scores[1], keys, queries[step][0], queries[step][1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int own = key + i / 2 * 8;
        const float value = PLANES ? __fmul_rn(scores[i / 2][i % 2], __uint_as_float(tile.scales[0][0][own])) : scores[i / 2][i % 2];
        out[lane % 4 * 2 + i % 2][own] = own < visible ? __fmul_rn(value, SCORE_FACTOR) : __int_as_float(0xff800000);
    }
}

__device__ __forceinline__ int first_channel(int octet) {
    const int number = threadIdx.x / 32 * OCTETS + octet;
    return number % PARTS * WORDS + number / PARTS * 8;
}

// Every warp takes the whole tile's softmax, in the layout of mma's second operand: a thread has one head.
template <bool HAS_WIDE>
__device__ __forceinline__ void absorb(State& state, float& top, const float (&in)[8][TILE + 8], const Tile& tile, const Shared& shared) {
    const int lane = threadIdx.x & 31, warp = threadIdx.x / 32, pair = lane % 4 * 2;
    float2 scores[8];
    const float earlier_top = top;
#pragma unroll
    for (int eight = 0; eight < 8; ++eight) {
        scores[eight] = *(const float2*)&in[lane / 4][8 * eight + pair];
        top = fmaxf(top, fmaxf(scores[eight].x, scores[eight].y));
    }
    top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 1));
    top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 2));
    const float own_decay = power_of_two(earlier_top - top);
#pragma unroll
    for (int head = 0; head < 2; ++head) {
        const float decay = __shfl_sync(0xffffffff, own_decay, 4 * (pair + head));
        state.total[head] = __fmul_rn(state.total[head], decay);
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) state.sums[octet][head] = __fmul_rn(state.sums[octet][head], decay);
    }
    constexpr int LOADS = (OCTETS + PARTS - 1) / PARTS;
    const int first_chunk = warp * OCTETS / PARTS, first_part = OCTETS < PARTS ? warp % 2 * 2 : 0;
    u32 words[LOADS][4];
    float same_total[2] = {};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int load = 0; load < LOADS * (step % 2 == 0); ++load)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[load][0]), "=r"(words[load][1]), "=r"(words[load][2]), "=r"(words[load][3])
                         : "r"(address(tile.rows[1] + chunk_index(16 * step + lane, first_chunk + load))));
        u32 plain[2], scaled[2], values[OCTETS / 2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int eight = 2 * step + half, key = 8 * eight + pair;
            const float first = power_of_two(scores[eight].x - top), second = power_of_two(scores[eight].y - top);
            const float2 outer = PLANES ? *(const float2*)&tile.scales[1][0][key] : float2{};
            plain[half] = to_bf16(first, second);
            scaled[half] = PLANES ? to_bf16(__fmul_rn(first, outer.x), __fmul_rn(second, outer.y)) : plain[half];
            const uint2 bytes = PARTS == 4 ? *(const uint2*)&tile.scales[1][1 + first_chunk / 2][key] : uint2{};
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet) {
                const int part = first_part + octet % PARTS;
                const u32 factors = block_factors(__byte_perm(bytes.x, bytes.y, part / 2 ? 0x7632 : 0x5410), octet);
                u32& value = values[octet / 2][2 * half + octet % 2];
                value = decoded(words[octet / PARTS][eight % 4] >> 4 * first_part, octet % PARTS, factors);
                if (HAS_WIDE && key < WIDE) {
                    const int channel = first_channel(octet) + lane / 4;
                    value = shared.wide[1][pair % 4][channel] | u32(shared.wide[1][pair % 4 + 1][channel]) << 16;
                }
            }
        }
        multiply_add(state.total, same_total, {0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80}, plain[0], plain[1]);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet += 2)
            multiply_add(state.sums[octet], state.sums[octet + 1], values[octet / 2], scaled[0], scaled[1]);
    }
}

__device__ __forceinline__ void merge(State& earlier, const State& later) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
        const float top = fmaxf(earlier.top[head], later.top[head]);
        const float kept = power_of_two(earlier.top[head] - top), added = power_of_two(later.top[head] - top);
        const auto sum = [&](float a, float b) { return __fadd_rn(__fmul_rn(a, kept), __fmul_rn(b, added)); };
        earlier.top[head] = top, earlier.total[head] = sum(earlier.total[head], later.total[head]);
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) earlier.sums[octet][head] = sum(earlier.sums[octet][head], later.sums[octet][head]);
    }
}

// The merged state of the spans of keys from `begin` to `end`.
__device__ __forceinline__ State attend(Shared& shared, const u32* query, const uint4* entries, const u32* scales, const int* pages,
                                        int kv_head, int prefix_length, int last, int begin, int end) {
    const int lane = threadIdx.x & 31;
    u32 queries[DIM / 16][2];
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) queries[i / 2][i % 2] = query[4 * i + lane % 4];

    // Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
    const auto place_of = [&](int key) -> u32 { return min(key, last) + (min(key, last) < prefix_length ? 0 : -prefix_length & (PAGE - 1)); };
    // Each warp fetches the keys that it scores. Neighbouring lanes take neighbouring chunks, which reads whole lines.
    constexpr int SHARERS = CHUNKS < 8 ? CHUNKS : 8, ROUNDS = SHARERS / 2;
    const int first_row = threadIdx.x / 32 * 16, own_row = first_row + lane % 16;
    const auto fetch = [&](int first, int page, Tile& tile) {
        if (first < end) {
            const int page_head = page * 2 * KV_HEADS + kv_head, offset = place_of(first + own_row) % PAGE;
#pragma unroll
            for (int round = 0; round < ROUNDS; ++round) {
                const int row = round * (32 / SHARERS) + lane / SHARERS;
                const uint4* source = entries + (long long)__shfl_sync(0xffffffff, page_head * PAGE_ROWS + offset, row) * CHUNKS + lane % SHARERS;
#pragma unroll
                for (int i = 0; i < 2 * CHUNKS / SHARERS; ++i)
                    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                                 ::"r"(address(tile.rows[i % 2] + chunk_index(first_row + row, i / 2 * SHARERS + lane % SHARERS))),
                                 "l"(source + i % 2 * KV_HEADS * PAGE_ROWS * CHUNKS + i / 2 * SHARERS) : "memory");
            }
            const u32* source = scales + (page_head + lane / 16 * KV_HEADS) * PLANES * PAGE + offset;
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane)
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                             ::"r"(address(&tile.scales[lane / 16][plane][own_row])), "l"(source + plane * PAGE) : "memory");
        }
        asm volatile("cp.async.commit_group;");
    };

    int ahead[SLOTS];
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) ahead[slot] = pages[place_of(begin + slot * TILE + own_row) / PAGE];
#pragma unroll
    for (int slot = 0; slot < SLOTS - 1; ++slot) fetch(begin + slot * TILE, ahead[slot], shared.tiles[slot]);
    if (WIDE && begin == 0) {
        // A wide token's last two quarters lie PAGE rows below its first two.
        for (int i = threadIdx.x; i < 16 * WORDS / 2; i += 128) {
            const int word = i % (WORDS / 2), lower = i / (WORDS / 2) % 2, token = i / WORDS % 4, kind = i / (4 * WORDS);
            const u32 place = place_of(token);
            const long long row = (pages[place / PAGE] * 2 * KV_HEADS + kind * KV_HEADS + kv_head) * PAGE_ROWS + lower * PAGE + place % PAGE;
            const u32 words = ((const u32*)(entries + row * CHUNKS))[word];
#pragma unroll
            for (int part = 0; part < 2; ++part) ((u32*)shared.wide[kind][token])[(2 * lower + part) * WORDS / 2 + word] = widened(words, part);
        }
        __syncthreads();
    }
    State done = {{NO_SCORE, NO_SCORE}}, state = {};
    float top = NO_SCORE;
    int page = ahead[SLOTS - 1];
    for (int first = begin, slot = 0; first < end; first += TILE, slot = slot + 1 == SLOTS ? 0 : slot + 1) {
        const Tile& tile = shared.tiles[slot];
        auto& scores = shared.scores[first / TILE & 1];
        asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
        __syncwarp();
        if (WIDE && first == 0) score<true>(scores, tile, queries, shared, last + 1);
        else score<false>(scores, tile, queries, shared, last + 1 - first);
        __syncthreads();
        fetch(first + (SLOTS - 1) * TILE, page, shared.tiles[slot ? slot - 1 : SLOTS - 1]);
        page = pages[place_of(first + SLOTS * TILE + own_row) / PAGE];
        if (WIDE && first == 0) absorb<true>(state, top, scores, tile, shared);
        else absorb<false>(state, top, scores, tile, shared);
        if ((first + TILE) % SPAN == 0 || first + TILE >= end) {
#pragma unroll
            for (int head = 0; head < 2; ++head) state.top[head] = __shfl_sync(0xffffffff, top, 4 * (lane % 4 * 2 + head));
            merge(done, state);
            state = State{}, top = NO_SCORE;
        }
    }
    return done;
}

__device__ __forceinline__ void store_result(const State& state, unsigned short* out, int members) {
    const int lane = threadIdx.x & 31;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
        const int member = lane % 4 * 2 + head;
        float inverse;
        asm("div.full.f32 %0, 0f3F800000, %1;" : "=f"(inverse) : "f"(state.total[head]));
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet)
            if (member < members) out[member * DIM + first_channel(octet) + lane / 4] = to_bf16(__fmul_rn(state.sums[octet][head], inverse), 0);
    }
}

// Records are numbered through all sequences, so that those with work come first and spread evenly over the card.
// Returns the sequence that has this one, or a number past the last, and makes `record` its number within it.
__device__ __forceinline__ int find_sequence(int& record, const long long* positions, int sequences, int most_records) {
    const int lane = threadIdx.x & 31;
    for (int first = 0; first < sequences; first += 32) {
        const int own = first + lane < sequences ? min(int(positions[first + lane]) / SPAN + 1, most_records) : 0;
        int end = own;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) end += __shfl_up_sync(0xffffffff, end, distance) * (lane >= distance);
        const int earlier = __popc(__ballot_sync(0xffffffff, end <= record));
        record -= __reduce_add_sync(0xffffffff, lane < earlier ? own : 0);
        if (earlier < 32) return first + earlier;
    }
    return sequences;
}

// A task is a sequence, a KV head and up to eight of its query heads. Its spans make up to `most_records` records.
extern "C" __global__ void __launch_bounds__(128, 4) cached_attention(
    const unsigned short* rotated, unsigned short* out, State* records, int* arrivals, const long long* addresses,
    const int* page_table, const long long* prefix_lengths, const long long* positions,
    int sequences, int layer, int table_stride, int most_records) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *(Shared*)memory;
    constexpr int BLOCKS = (GROUP + 7) / 8;
    const int kv_head = blockIdx.x / BLOCKS, first_member = blockIdx.x % BLOCKS * 8;
    const uint4* entries = (const uint4*)addresses[2 * layer];
    const u32* scales = (const u32*)addresses[2 * layer + 1];
    for (int number = blockIdx.y;; number += gridDim.y) {
        int record = most_records > 1 ? number : 0;
        const int sequence = most_records > 1 ? find_sequence(record, positions, sequences, most_records) : number;
        if (sequence >= sequences) return;
        const int last = positions[sequence], spans = last / SPAN + 1, count = min(spans, most_records);
        // The first record takes the spans for which there is no room.
        const int final_span = record + spans - count;
        const int begin = record ? final_span * SPAN : 0, end = min((final_span + 1) * SPAN, last + 1);
        const int query_head = kv_head * GROUP + min(first_member + threadIdx.x % 32 / 4, GROUP - 1);
        const u32* query = (const u32*)(rotated + ((long long)sequence * (QUERY_HEADS + 2 * KV_HEADS) + query_head) * DIM);
        const int* pages = page_table + (long long)sequence * table_stride;
        State state = attend(shared, query, entries, scales, pages, kv_head, prefix_lengths[sequence], last, begin, end);
        if (count > 1) {
            const int task = sequence * gridDim.x + blockIdx.x;
            State* own = records + (long long)task * most_records * 128 + threadIdx.x;
            own[record * 128] = state;
            __syncthreads();
            if (threadIdx.x == 0)
                asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(shared.arrived) : "l"(arrivals + task) : "memory");
            __syncthreads();
            if (shared.arrived + 1 < count) continue;
            arrivals[task] = 0, state = State{{NO_SCORE, NO_SCORE}};
#pragma unroll 4
            for (int other = 0; other < count; ++other) merge(state, State(own[other * 128]));
        }
        store_result(state, out + ((long long)sequence * QUERY_HEADS + kv_head * GROUP + first_member) * DIM, GROUP - first_member);
        __syncthreads();
    }
}

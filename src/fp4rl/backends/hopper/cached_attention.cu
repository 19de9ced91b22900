// Attention of new tokens over the paged cache. It repeats kernels/decoding.py operation for operation, but takes
// less time for a tile, which is what few sequences wait for.
//
// A column is one query head of one new token, and a program takes BLOCKS blocks of eight. In each round, every warp
// scores and weighs 16 keys, and then sums 16 of the values' channels over all of the round's keys.
// A row of the cache is 16-bit words, and word c holds the channels c, c + WORDS, ... of PARTS parts.
//
// The host defines DIM, QUERY_HEADS, KV_HEADS, PARTS, PAGE_ROWS, WIDE, SPAN, SLOTS, BLOCKS and SCORE_FACTOR.

typedef unsigned int u32;

constexpr int TILE = 64, PAGE = 16, GROUP = QUERY_HEADS / KV_HEADS, COLUMNS = 8 * BLOCKS;
constexpr int WARPS = DIM / 16, THREADS = 32 * WARPS, ROUND = 16 * WARPS, TILES = ROUND / TILE;
constexpr int WORDS = DIM / PARTS, CHUNKS = WORDS / 8;  // of 16 bytes
constexpr int PLANES = PARTS == 4 ? 1 + DIM / 64 : PARTS - 1;  // of scales: the outer one, then the blocks'
constexpr float NO_SCORE = -0x1p126f;

// Keys, then values.
struct Stage {
    uint4 rows[2][ROUND * CHUNKS];
    u32 scales[2][PLANES ? PLANES : 1][ROUND];
};

struct Shared {
    Stage stages[SLOTS];
    // Eight BF16 columns for each key: as they are, and then times the value's outer scale.
    uint4 weights[2][BLOCKS][ROUND];
    float tops[TILES][COLUMNS][4];  // of each warp's keys
    float totals[COLUMNS];
    unsigned short wide[2][4][DIM];
    int arrived;
};

// One block in mma's layout: a thread has two columns, and one channel of each of its warp's two octets.
struct State {
    float top[2], total[2], sums[2][2];
};

// A state in global memory. Tops and totals are the same in all threads that have the same columns.
struct Record {
    float4 sums[THREADS], tops_and_totals[4];
};

// What a program attends with, and over.
struct Task {
    const unsigned short* queries;  // the run's first row, at the KV head's first query head
    const long long* positions;  // from that row on
    const int* pages;
    int kv_head, first_column, columns, prefix_length, last;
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

__device__ __forceinline__ void load_transposed(u32 (&words)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address(row)) : "memory");
}

// A thread gets [block][key, of two that lie eight apart][column]. Keys count from the round's first, at `first`.
template <bool HAS_WIDE>
__device__ __forceinline__ void score(float (&scores)[BLOCKS][2][2], Shared& shared, const Stage& stage,
                                      const u32 (&queries)[BLOCKS][DIM / 16][2], const int (&lasts)[BLOCKS][2], int first) {
    const int lane = threadIdx.x & 31, warp = threadIdx.x / 32, key = 16 * warp + lane / 4;
    u32 words[CHUNKS / 2][4];
#pragma unroll
    for (int pair = 0; pair < CHUNKS / 2; ++pair)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[pair][0]), "=r"(words[pair][1]), "=r"(words[pair][2]), "=r"(words[pair][3])
                     : "r"(address(stage.rows[0] + chunk_index(16 * warp + lane % 16, 2 * pair + lane / 16))));
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
        const int part = step / (CHUNKS / 2), pair = step % (CHUNKS / 2);
        u32 keys[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 bytes = PARTS == 4 ? stage.scales[0][(1 + pair) * (PARTS == 4)][key + i % 2 * 8] : 0;
            keys[i] = decoded(words[pair][i], part, doubled_half(block_factors(bytes, part), part / 2));
            if (HAS_WIDE && i % 2 == 0 && key < WIDE) keys[i] = *(const u32*)&shared.wide[0][key][16 * step + 4 * i + lane % 4 * 2];
        }
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
            multiply_add(scores[block][0], scores[block][1], keys, queries[block][step][0], queries[block][step][1]);
    }
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const int block = i / 2, column = i % 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int own = key + 8 * half;
            float& value = scores[block][half][column];
            if (PLANES) value = __fmul_rn(value, __uint_as_float(stage.scales[0][0][own]));
            value = first + own <= lasts[block][column] ? __fmul_rn(value, SCORE_FACTOR) : __int_as_float(0xff800000);
        }
        float top = fmaxf(scores[block][0][column], scores[block][1][column]);
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, distance));
        if (lane < 4) shared.tops[warp / 4][8 * block + 2 * lane + column][warp % 4] = top;
    }
}

// Takes the running maximum through the round's tiles, and weighs this warp's keys by the one after their tile.
__device__ __forceinline__ void weigh(State (&states)[BLOCKS], float (&decays)[TILES][BLOCKS][2], Shared& shared,
                                      const Stage& stage, const float (&scores)[BLOCKS][2][2]) {
    const int lane = threadIdx.x & 31, warp = threadIdx.x / 32;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        float own_top[2];
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i) {
            const int tile = i / 2, column = i % 2;
            const float4 four = *(const float4*)shared.tops[tile][8 * block + lane % 4 * 2 + column];
            const float earlier = states[block].top[column];
            const float top = fmaxf(earlier, fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
            decays[tile][block][column] = power_of_two(earlier - top);
            states[block].top[column] = top;
            if (tile == 0 || tile == warp / 4) own_top[column] = top;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int key = 16 * warp + 8 * half + lane / 4;
            const float left = power_of_two(scores[block][half][0] - own_top[0]), right = power_of_two(scores[block][half][1] - own_top[1]);
            ((u32*)&shared.weights[0][block][key])[lane % 4] = to_bf16(left, right);
            if (PLANES) {
                const float outer = __uint_as_float(stage.scales[1][0][key]);
                ((u32*)&shared.weights[1][block][key])[lane % 4] = to_bf16(__fmul_rn(left, outer), __fmul_rn(right, outer));
            }
        }
    }
}

__device__ __forceinline__ int first_channel(int octet) {
    const int number = threadIdx.x / 32 * 2 + octet;
    return number % PARTS * WORDS + number / PARTS * 8;
}

// mma's first operand for the 16 keys from `first` on, which are the `step`th half of those in `words`.
template <bool HAS_WIDE, int LOADS>
__device__ __forceinline__ void decode_values(u32 (&values)[4], const u32 (&words)[LOADS][4], const Shared& shared,
                                              const Stage& stage, int first, int step) {
    const int lane = threadIdx.x & 31, warp = threadIdx.x / 32, pair = lane % 4 * 2;
    const int first_part = PARTS == 4 ? warp % 2 * 2 : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int key = first + 8 * half + pair;
        const uint2 bytes = PARTS == 4 ? *(const uint2*)&stage.scales[1][(1 + warp / 4) * (PARTS == 4)][key] : uint2{};
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) {
            const u32 factors = block_factors(__byte_perm(bytes.x, bytes.y, first_part ? 0x7632 : 0x5410), octet);
            u32& value = values[2 * half + octet];
            value = decoded(words[octet / PARTS][2 * step + half] >> 4 * first_part, octet % PARTS, factors);
            if (HAS_WIDE && key < WIDE) {
                const int channel = first_channel(octet) + lane / 4;
                value = shared.wide[1][pair % 4][channel] | u32(shared.wide[1][pair % 4 + 1][channel]) << 16;
            }
        }
    }
}

template <bool HAS_WIDE>
__device__ __forceinline__ void add_values(State (&states)[BLOCKS], const float (&decays)[TILES][BLOCKS][2], const Shared& shared, const Stage& stage) {
    const int lane = threadIdx.x & 31, first_chunk = threadIdx.x / 32 * 2 / PARTS;
    constexpr int LOADS = PARTS == 1 ? 2 : 1;
#pragma unroll
    for (int first = 0; first < ROUND; first += 32) {
        u32 words[LOADS][4], weights[BLOCKS][4];
#pragma unroll
        for (int load = 0; load < LOADS; ++load) load_transposed(words[load], stage.rows[1] + chunk_index(first + lane, first_chunk + load));
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
            load_transposed(weights[block], &shared.weights[PLANES > 0][block][first + lane]);
#pragma unroll
            for (int i = 0; i < 4 * (first % TILE == 0); ++i)
                states[block].sums[i / 2][i % 2] = __fmul_rn(states[block].sums[i / 2][i % 2], decays[first / TILE][block][i % 2]);
        }
#pragma unroll
        for (int step = 0; step < 2; ++step) {
            u32 values[4];
            decode_values<HAS_WIDE>(values, words, shared, stage, first + 16 * step, step);
#pragma unroll
            for (int block = 0; block < BLOCKS; ++block)
                multiply_add(states[block].sums[0], states[block].sums[1], values, weights[block][2 * step], weights[block][2 * step + 1]);
        }
    }
}

// Only the warp with the block's number keeps its total, until the span ends.
__device__ __forceinline__ void add_totals(State (&states)[BLOCKS], const float (&decays)[TILES][BLOCKS][2], const Shared& shared) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        if (threadIdx.x / 32 != block) continue;
        float (&total)[2] = states[block].total, same_total[2] = {};
#pragma unroll
        for (int first = 0; first < ROUND; first += 32) {
            u32 weights[4];
            load_transposed(weights, &shared.weights[0][block][first + threadIdx.x % 32]);
#pragma unroll
            for (int i = 0; i < 2 * (first % TILE == 0); ++i) total[i] = __fmul_rn(total[i], decays[first / TILE][block][i]);
#pragma unroll
            for (int step = 0; step < 2; ++step)
                multiply_add(total, same_total, {0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80}, weights[2 * step], weights[2 * step + 1]);
        }
    }
}

__device__ __forceinline__ void clear(State (&states)[BLOCKS]) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) states[block] = State{{NO_SCORE, NO_SCORE}};
}

__device__ __forceinline__ void merge(State& earlier, const State& later) {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
        const float top = fmaxf(earlier.top[column], later.top[column]);
        const float kept = power_of_two(earlier.top[column] - top), added = power_of_two(later.top[column] - top);
        const auto sum = [&](float a, float b) { return __fadd_rn(__fmul_rn(a, kept), __fmul_rn(b, added)); };
        earlier.top[column] = top, earlier.total[column] = sum(earlier.total[column], later.total[column]);
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) earlier.sums[octet][column] = sum(earlier.sums[octet][column], later.sums[octet][column]);
    }
}

__device__ __forceinline__ void end_span(State (&done)[BLOCKS], State (&states)[BLOCKS], Shared& shared) {
    const int pair = threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i)
        if (threadIdx.x / 4 == i / 2 * 8) shared.totals[i / 2 * 8 + pair + i % 2] = states[i / 2].total[i % 2];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) states[i / 2].total[i % 2] = shared.totals[i / 2 * 8 + pair + i % 2];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) merge(done[block], states[block]);
    clear(states);
}

// The kernel before writes the queries and the new keys and values, and may still be running until this.
__device__ __forceinline__ void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// Merges the spans of keys from `begin` to `end` into `done`.
__device__ __forceinline__ void attend(State (&done)[BLOCKS], Shared& shared, const Task& task, const uint4* entries, const u32* scales,
                                       int begin, int end) {
    const int lane = threadIdx.x & 31;
    // Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
    const auto place_of = [&](int key) -> u32 {
        return min(key, task.last) + (min(key, task.last) < task.prefix_length ? 0 : -task.prefix_length & (PAGE - 1));
    };
    // Each warp fetches the keys that it scores. Neighbouring lanes take neighbouring chunks, which reads whole lines.
    constexpr int SHARERS = CHUNKS < 8 ? CHUNKS : 8, TURNS = SHARERS / 2;
    const int first_row = threadIdx.x / 32 * 16, own_row = first_row + lane % 16;
    const auto fetch = [&](int first, int page, Stage& stage) {
        if (first < end) {
            const int page_head = page * 2 * KV_HEADS + task.kv_head, offset = place_of(first + own_row) % PAGE;
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                const int row = turn * (32 / SHARERS) + lane / SHARERS;
                const uint4* source = entries + (long long)__shfl_sync(0xffffffff, page_head * PAGE_ROWS + offset, row) * CHUNKS + lane % SHARERS;
#pragma unroll
                for (int i = 0; i < 2 * CHUNKS / SHARERS; ++i)
                    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                                 ::"r"(address(stage.rows[i % 2] + chunk_index(first_row + row, i / 2 * SHARERS + lane % SHARERS))),
                                 "l"(source + i % 2 * KV_HEADS * PAGE_ROWS * CHUNKS + i / 2 * SHARERS) : "memory");
            }
            const u32* source = scales + (page_head + lane / 16 * KV_HEADS) * PLANES * PAGE + offset;
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane)
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                             ::"r"(address(&stage.scales[lane / 16][plane][own_row])), "l"(source + plane * PAGE) : "memory");
        }
        asm volatile("cp.async.commit_group;");
    };

    int ahead[SLOTS], lasts[BLOCKS][2];
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) ahead[slot] = task.pages[place_of(begin + slot * ROUND + own_row) / PAGE];
    // Past the run's end its last column repeats.
    const auto column_at = [&](int offset) { return min(task.first_column + offset, task.columns - 1); };
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) lasts[i / 2][i % 2] = task.positions[column_at(i / 2 * 8 + lane % 4 * 2 + i % 2) / GROUP];
    // L2 stays true to what the kernel before is still writing.
#pragma unroll
    for (int slot = 0; slot < SLOTS - 1; ++slot) {
        const long long page_head = (ahead[slot] * 2 + lane / 16) * KV_HEADS + task.kv_head;
        const long long row = page_head * PAGE_ROWS + place_of(begin + slot * ROUND + own_row) % PAGE;
        if (begin + slot * ROUND < end) asm volatile("prefetch.global.L2 [%0];" ::"l"(entries + row * CHUNKS));
    }
    await_inputs();
#pragma unroll
    for (int slot = 0; slot < SLOTS - 1; ++slot) fetch(begin + slot * ROUND, ahead[slot], shared.stages[slot]);
    u32 queries[BLOCKS][DIM / 16][2];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        const int column = column_at(8 * block + lane / 4);
        const u32* query = (const u32*)(task.queries + (column / GROUP * (QUERY_HEADS + 2 * KV_HEADS) + column % GROUP) * DIM);
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) queries[block][i / 2][i % 2] = query[4 * i + lane % 4];
    }
    if (WIDE && begin == 0) {
        // A wide token's last two quarters lie PAGE rows below its first two.
        for (int i = threadIdx.x; i < 16 * WORDS / 2; i += THREADS) {
            const int word = i % (WORDS / 2), lower = i / (WORDS / 2) % 2, token = i / WORDS % 4, kind = i / (4 * WORDS);
            const u32 place = place_of(token);
            const long long row = (task.pages[place / PAGE] * 2 * KV_HEADS + kind * KV_HEADS + task.kv_head) * PAGE_ROWS + lower * PAGE + place % PAGE;
            const u32 words = ((const u32*)(entries + row * CHUNKS))[word];
#pragma unroll
            for (int part = 0; part < 2; ++part) ((u32*)shared.wide[kind][token])[(2 * lower + part) * WORDS / 2 + word] = widened(words, part);
        }
        __syncthreads();
    }
    State states[BLOCKS];
    clear(states);
    int page = ahead[SLOTS - 1];
    for (int first = begin, slot = 0; first < end; first += ROUND, slot = slot + 1 == SLOTS ? 0 : slot + 1) {
        const Stage& stage = shared.stages[slot];
        float scores[BLOCKS][2][2] = {}, decays[TILES][BLOCKS][2];
        asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
        __syncwarp();
        if (WIDE && first == 0) score<true>(scores, shared, stage, queries, lasts, first);
        else score<false>(scores, shared, stage, queries, lasts, first);
        __syncthreads();
        fetch(first + (SLOTS - 1) * ROUND, page, shared.stages[slot ? slot - 1 : SLOTS - 1]);
        page = task.pages[place_of(first + SLOTS * ROUND + own_row) / PAGE];
        weigh(states, decays, shared, stage, scores);
        __syncthreads();
        if (WIDE && first == 0) add_values<true>(states, decays, shared, stage);
        else add_values<false>(states, decays, shared, stage);
        add_totals(states, decays, shared);
        if ((first + ROUND) % SPAN == 0 || first + ROUND >= end) end_span(done, states, shared);
    }
}

// `out` is laid out as Task::queries is, but without key and value heads.
__device__ __forceinline__ void store_result(const State (&states)[BLOCKS], const Task& task, unsigned short* out) {
    const int lane = threadIdx.x & 31;
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const State& state = states[i / 2];
        const int column = task.first_column + i / 2 * 8 + lane % 4 * 2 + i % 2;
        unsigned short* head = out + (column / GROUP * QUERY_HEADS + column % GROUP) * DIM;
        float inverse;
        asm("div.full.f32 %0, 0f3F800000, %1;" : "=f"(inverse) : "f"(state.total[i % 2]));
#pragma unroll
        for (int octet = 0; octet < 2; ++octet)
            if (column < task.columns) head[first_channel(octet) + lane / 4] = to_bf16(__fmul_rn(state.sums[octet][i % 2], inverse), 0);
    }
}

// Writes `states` as one of a task's `count` records. The program that writes the last of them merges all in order,
// and only for that one is the result true.
__device__ __forceinline__ bool exchange(State (&states)[BLOCKS], Shared& shared, Record* records, int record, int count, int* arrivals) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        const State& state = states[block];
        Record& own = records[record * BLOCKS + block];
        own.sums[threadIdx.x] = make_float4(state.sums[0][0], state.sums[0][1], state.sums[1][0], state.sums[1][1]);
        if (threadIdx.x < 4) own.tops_and_totals[threadIdx.x] = make_float4(state.top[0], state.top[1], state.total[0], state.total[1]);
    }
    __syncthreads();
    if (threadIdx.x == 0) asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(shared.arrived) : "l"(arrivals) : "memory");
    __syncthreads();
    if (shared.arrived + 1 < count) return false;
    *arrivals = 0;
    clear(states);
    // Several records are read before the first is needed, since each read waits for L2.
    constexpr int AHEAD = 8 / BLOCKS;
    for (int first = 0; first < count; first += AHEAD) {
        State read[AHEAD * BLOCKS];
#pragma unroll
        for (int i = 0; i < AHEAD * BLOCKS; ++i) {
            const Record& other = records[min(first + i / BLOCKS, count - 1) * BLOCKS + i % BLOCKS];
            const float4 sums = other.sums[threadIdx.x], rest = other.tops_and_totals[threadIdx.x % 4];
            read[i] = State{{rest.x, rest.y}, {rest.z, rest.w}, {{sums.x, sums.y}, {sums.z, sums.w}}};
        }
#pragma unroll
        for (int i = 0; i < AHEAD * BLOCKS; ++i)
            if (first + i / BLOCKS < count) merge(states[i % BLOCKS], read[i]);
    }
    return true;
}

// A sequence's rows, and how they and its keys are divided.
struct Run {
    int start, rows, last, tasks, records;
};

__device__ __forceinline__ Run run_of(int sequence, const long long* starts, const long long* positions, int most_records) {
    const int start = starts ? starts[sequence] : sequence, rows = starts ? starts[sequence + 1] - start : 1;
    const int last = rows ? positions[start + rows - 1] : 0;
    return {start, rows, last, (rows * GROUP + COLUMNS - 1) / COLUMNS, min(last / SPAN + 1, most_records)};
}

// Records are numbered through all sequences, so that those with work come first and spread evenly over the card.
// Returns the sequence that has this one, or a number past the last, and makes `number` count within it.
__device__ __forceinline__ int find_sequence(int& number, const long long* starts, const long long* positions, int sequences, int most_records) {
    const int lane = threadIdx.x & 31;
    for (int first = 0; first < sequences; first += 32) {
        const Run run = run_of(min(first + lane, sequences - 1), starts, positions, most_records);
        const int own = first + lane < sequences ? run.tasks * run.records : 0;
        int end = own;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) end += __shfl_up_sync(0xffffffff, end, distance) * (lane >= distance);
        const int earlier = __popc(__ballot_sync(0xffffffff, end <= number));
        number -= __reduce_add_sync(0xffffffff, lane < earlier ? own : 0);
        if (earlier < 32) return first + earlier;
    }
    return sequences;
}

// A task is a sequence, a KV head and up to COLUMNS of its columns. Its spans make up to `most_records` records.
// Without `starts`, each sequence has one row.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS) cached_attention(
    const unsigned short* rotated, unsigned short* out, Record* records, int* arrivals, const long long* addresses,
    const int* page_table, const long long* prefix_lengths, const long long* positions, const long long* starts,
    int sequences, int layer, int table_stride, int most_tasks, int most_records) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *(Shared*)memory;
    const int kv_head = blockIdx.x;
    const uint4* entries = (const uint4*)addresses[2 * layer];
    const u32* scales = (const u32*)addresses[2 * layer + 1];
    const bool is_regular = most_records == 1 && !starts;
    for (int next = blockIdx.y;; next += gridDim.y) {
        int number = is_regular ? next % most_tasks : next;
        const int sequence = is_regular ? next / most_tasks : find_sequence(number, starts, positions, sequences, most_records);
        if (sequence >= sequences) return await_inputs();
        const Run run = run_of(sequence, starts, positions, most_records);
        const int record = number / run.tasks, own_task = number % run.tasks;
        // The first record takes the spans for which there is no room.
        const int final_span = record + run.last / SPAN + 1 - run.records;
        const int begin = record ? final_span * SPAN : 0, end = min((final_span + 1) * SPAN, run.last + 1);
        const Task task = {rotated + ((long long)run.start * (QUERY_HEADS + 2 * KV_HEADS) + kv_head * GROUP) * DIM, positions + run.start,
                           page_table + (long long)sequence * table_stride, kv_head, own_task * COLUMNS, run.rows * GROUP,
                           int(prefix_lengths[sequence]), run.last};
        State states[BLOCKS];
        clear(states);
        attend(states, shared, task, entries, scales, begin, end);
        const long long index = (sequence * KV_HEADS + kv_head) * most_tasks + own_task;
        if (run.records == 1 || exchange(states, shared, records + index * most_records * BLOCKS, record, run.records, arrivals + index))
            store_result(states, task, out + ((long long)run.start * QUERY_HEADS + kv_head * GROUP) * DIM);
    }
}

// Attention of new tokens over the paged cache. It repeats kernels/decoding.py operation for operation, but keeps
// every multiprocessor reading the cache however few sequences there are.
//
// Each multiprocessor has one program, which takes an equal share of all spans. Keys go through it in rounds, and
// three teams of four warps work on different rounds at once:
//   fetchers copy a round's keys and values into a stage of shared memory,
//   scorers turn the keys into softmax weights, 32 keys a warp,
//   summers add up the weighted values, a quarter of the channels a warp.
// A column is one query head of one new token, and a block is eight of them.
// A row of the cache is 16-bit words, and word c holds the channels c, c + WORDS, ... of PARTS parts.
//
// The host defines DIM, QUERY_HEADS, KV_HEADS, PARTS, PAGE_ROWS, WIDE, SPAN, SLOTS, MOST_BLOCKS and SCORE_FACTOR.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int TILE = 64, ROUND = 2 * TILE, PAGE = 16, GROUP = QUERY_HEADS / KV_HEADS, MOST_COLUMNS = 8 * MOST_BLOCKS;
constexpr int WORDS = DIM / PARTS, CHUNKS = WORDS / 8;  // of 16 bytes
constexpr int PLANES = PARTS == 4 ? 1 + DIM / 64 : PARTS - 1;  // of scales: the outer one, then the blocks'
constexpr int OCTETS = DIM / 32;  // runs of eight channels that a warp sums
constexpr int RECORD = DIM + 4;  // floats: the sums, the greatest score, the total, and the number of records
constexpr float NO_SCORE = -0x1p126f;

// Aligned, so that the swizzle of its rows holds.
struct __align__(128) Stage {
    // Keys, then values.
    uint4 rows[2][ROUND * CHUNKS];
    u32 scales[2][PLANES ? PLANES : 1][ROUND];
    uint4 wide_rows[2][4][4];  // a wide token's last two quarters
    // A block's BF16 weights for each key: as they are, and then times the value's outer scale.
    uint4 weights[PLANES ? 2 : 1][MOST_BLOCKS][ROUND];
    float warp_tops[MOST_COLUMNS][4], decays[2][MOST_COLUMNS], tops[MOST_COLUMNS], totals[MOST_COLUMNS];
    u64 fetched, scored, summed;  // barriers
};

struct Arguments {
    const unsigned short* rotated;
    unsigned short* out;
    float* records;
    const long long* addresses;
    const int* page_table;
    const long long *prefix_lengths, *positions, *starts;
    int sequences, table_stride, most_records;
};

// Keys from `begin` to `end`, for some of the columns of one sequence and KV head. It makes one record.
struct Item {
    int sequence, first_row, last, kv_head, first_column, columns, record, records, begin, end;

    // Items take 1, 2 or 4 blocks, and no other number, for a quick compilation.
    __device__ bool needs_blocks(int blocks) const { return blocks <= MOST_BLOCKS && columns - first_column > 4 * blocks; }
    // Past the run's end its last column repeats.
    __device__ int column(int offset) const { return min(first_column + offset, columns - 1); }
    __device__ long long row(int offset) const { return first_row + column(offset) / GROUP; }
    __device__ int head(int offset) const { return kv_head * GROUP + column(offset) % GROUP; }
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

// The kernel before writes the queries and the new keys and values, and may still be running until this.
__device__ __forceinline__ void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// Where a team is among the stages. Each barrier completes once for every turn around them.
struct Ring {
    Stage* stages;
    int slot = 0, parity = 0;

    __device__ Stage& stage() const { return stages[slot]; }
    __device__ void advance() {
        if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
};

__device__ __forceinline__ void wait(const u64& barrier, int parity) {
    u32 is_done;
    do {
        asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
                     : "=r"(is_done) : "r"(address(&barrier)), "r"(parity) : "memory");
    } while (!is_done);
}

__device__ __forceinline__ void arrive_as_warp(u64& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}

template <int TEAM>
__device__ __forceinline__ void sync_team() { asm volatile("bar.sync %0, 128;" ::"n"(TEAM) : "memory"); }

// ---- Sharing the work

// A sequence's rows. A task is one KV head with up to MOST_COLUMNS columns.
struct Run {
    int first_row, columns, last, tasks;

    // From timings on an H200.
    __device__ int round_cost() const { return min(columns, MOST_COLUMNS) > 16 ? 7 : min(columns, MOST_COLUMNS) > 8 ? 5 : 4; }
    __device__ int task_cost() const { return (last / ROUND + 1) * round_cost(); }
};

__device__ __forceinline__ Run run_of(const Arguments& given, int sequence) {
    if (sequence >= given.sequences) return {};
    const int first_row = given.starts ? given.starts[sequence] : sequence;
    const int rows = given.starts ? given.starts[sequence + 1] - first_row : 1;
    const int last = rows ? given.positions[first_row + rows - 1] : 0;
    return {first_row, rows * GROUP, last, (rows * GROUP + MOST_COLUMNS - 1) / MOST_COLUMNS * KV_HEADS};
}

// All tasks' costs are laid end to end, and a program takes the items that begin in its part of that.
template <class Function>
__device__ __forceinline__ void for_each_item(const Arguments& given, Function function) {
    const int lane = threadIdx.x % 32;
    int total = 0;
#pragma unroll 4
    for (int sequence = lane; sequence < given.sequences; sequence += 32) {
        const Run run = run_of(given, sequence);
        total += run.tasks * run.task_cost();
    }
    const long long all = __reduce_add_sync(0xffffffff, total);
    const int low = all * blockIdx.x / gridDim.x, high = all * (blockIdx.x + 1) / gridDim.x;
    int sequence = 0, offset = 0;
    for (int earlier = 32; earlier == 32 && sequence < given.sequences; sequence += earlier) {
        const Run run = run_of(given, sequence + lane);
        int end = run.tasks * run.task_cost();
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) end += __shfl_up_sync(0xffffffff, end, distance) * (lane >= distance);
        earlier = __popc(__ballot_sync(0xffffffff, offset + end <= low));
        offset += __reduce_add_sync(0xffffffff, lane < earlier ? run.tasks * run.task_cost() : 0);
    }
    for (; offset < high; ++sequence) {
        const Run run = run_of(given, sequence);
        const int spans = run.last / SPAN + 1, records = min(spans, given.most_records);
        for (int task = max(low - offset, 0) / run.task_cost(); task < run.tasks && offset + task * run.task_cost() < high; ++task) {
#pragma unroll 1
            for (int record = 0; record < records; ++record) {
                // The first record takes the spans for which there is no room.
                const int final_span = record + spans - records, begin = record ? final_span * SPAN : 0;
                const int place = offset + task * run.task_cost() + begin / ROUND * run.round_cost();
                if (place < low || place >= high) continue;
                Item item = {sequence, run.first_row, run.last, task % KV_HEADS, task / KV_HEADS * MOST_COLUMNS, run.columns,
                             record, records, begin, min((final_span + 1) * SPAN, run.last + 1)};
                // Left alone, the compiler works out every column's addresses outside this loop, and spills them.
                asm volatile("" : "+r"(item.first_column));
                function(item);
            }
        }
        offset += run.tasks * run.task_cost();
    }
}

// ---- Fetchers

__device__ __forceinline__ void copy_chunk(uint4* target, const uint4* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(target)), "l"(source) : "memory");
}

__device__ __forceinline__ void fetch_item(const Arguments& given, const Item& item, Ring& ring, bool is_first) {
    const int key = threadIdx.x % ROUND, lane = key % 32, prefix_length = given.prefix_lengths[item.sequence];
    const uint4* entries = (const uint4*)given.addresses[0];
    const u32* scales = (const u32*)given.addresses[1];
    const int* pages = given.page_table + (long long)item.sequence * given.table_stride;
    constexpr int TO_VALUES = KV_HEADS * PAGE_ROWS * CHUNKS;
    // A key's page and head, and its offset there.
    const auto locate = [&](int first) {
        // Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
        const int position = min(first + key, item.last);
        const u32 place = position + (position < prefix_length ? 0 : -prefix_length & (PAGE - 1));
        return make_int2(pages[place / PAGE] * 2 * KV_HEADS + item.kv_head, place % PAGE);
    };
    if (is_first) {
        // L2 stays true to what the kernel before is still writing.
#pragma unroll
        for (int round = 0; round < 3; ++round) {
            const int2 at = locate(min(item.begin + round * ROUND, item.end));
            const uint4* row = entries + (long long)(at.x * PAGE_ROWS + at.y) * CHUNKS;
            asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(row), "l"(row + TO_VALUES));
        }
        await_inputs();
    }
    int2 next = locate(item.begin);
    for (int first = item.begin; first < item.end; first += ROUND, ring.advance()) {
        Stage& stage = ring.stage();
        const int2 at = next;
        const int own_row = at.x * PAGE_ROWS + at.y;
        next = locate(first + ROUND);
        wait(stage.summed, ring.parity ^ 1);
        // Neighbouring lanes take neighbouring chunks, which reads whole lines.
        constexpr int SHARERS = CHUNKS < 8 ? CHUNKS : 8;
#pragma unroll
        for (int turn = 0; turn < SHARERS; ++turn) {
            const int row = turn * (32 / SHARERS) + lane / SHARERS;
            const uint4* source = entries + (long long)__shfl_sync(0xffffffff, own_row, row) * CHUNKS + lane % SHARERS;
#pragma unroll
            for (int i = 0; i < 2 * CHUNKS / SHARERS; ++i)
                copy_chunk(stage.rows[i % 2] + chunk_index(key - lane + row, i / 2 * SHARERS + lane % SHARERS),
                           source + i % 2 * TO_VALUES + i / 2 * SHARERS);
        }
#pragma unroll
        for (int i = 0; i < 2 * PLANES; ++i)
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address(&stage.scales[i % 2][i / 2][key])),
                         "l"(scales + (at.x * PLANES * PAGE + at.y) + (i % 2 * KV_HEADS * PLANES + i / 2) * PAGE) : "memory");
        if (WIDE && first + key < WIDE) {
#pragma unroll
            for (int i = 0; i < 2 * CHUNKS * (WIDE > 0); ++i)
                copy_chunk(&stage.wide_rows[i % 2][key % 4][i / 2], entries + (long long)(own_row + PAGE) * CHUNKS + i % 2 * TO_VALUES + i / 2);
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(&stage.fetched)) : "memory");
    }
}

// ---- Scorers. In mma's layout a thread has two columns of each block, and four keys that lie eight apart.

template <bool HAS_WIDE, int BLOCKS>
__device__ __forceinline__ void score(float (&scores)[BLOCKS][4][2], const Stage& stage, const u32 (&queries)[BLOCKS][DIM / 16][2]) {
    const int lane = threadIdx.x % 32, first_key = threadIdx.x % ROUND - lane, key = first_key + lane / 4;
    u32 words[2][CHUNKS / 2][4];
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
        const int part = step / (CHUNKS / 2), pair = step % (CHUNKS / 2);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 (&own)[4] = words[half][pair], keys[4];
            if (part == 0)
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(own[0]), "=r"(own[1]), "=r"(own[2]), "=r"(own[3])
                             : "r"(address(stage.rows[0] + chunk_index(first_key + 16 * half + lane % 16, 2 * pair + lane / 16))));
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32 bytes = PARTS == 4 ? stage.scales[0][(1 + pair) * (PARTS == 4)][key + 16 * half + i % 2 * 8] : 0;
                keys[i] = decoded(own[i], part, doubled_half(block_factors(bytes, part), part / 2));
                if (HAS_WIDE && half == 0 && i % 2 == 0 && key < WIDE)
                    keys[i] = widened(part < 2 ? own[i] : ((const u32*)stage.wide_rows[0][key % 4])[8 * pair + 2 * i + lane % 4], part % 2);
            }
#pragma unroll
            for (int block = 0; block < BLOCKS; ++block)
                multiply_add(scores[block][2 * half], scores[block][2 * half + 1], keys, queries[block][step][0], queries[block][step][1]);
        }
    }
#pragma unroll
    for (int i = 0; i < 8 * BLOCKS; ++i) {
        float& value = scores[i / 8][i / 2 % 4][i % 2];
        if (PLANES) value = __fmul_rn(value, __uint_as_float(stage.scales[0][0][key + i / 2 % 4 * 8]));
        value = __fmul_rn(value, SCORE_FACTOR);
    }
}

template <int BLOCKS>
__device__ __forceinline__ void share_warp_tops(Stage& stage, const float (&scores)[BLOCKS][4][2]) {
    float tops[2 * BLOCKS];
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const float (&own)[4][2] = scores[i / 2];
        tops[i] = fmaxf(fmaxf(own[0][i % 2], own[1][i % 2]), fmaxf(own[2][i % 2], own[3][i % 2]));
    }
#pragma unroll
    for (int i = 0; i < 3 * 2 * BLOCKS; ++i) {
        float& top = tops[i % (2 * BLOCKS)];
        top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 4 << i / (2 * BLOCKS)));
    }
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i)
        if (threadIdx.x % 32 < 4) stage.warp_tops[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2][threadIdx.x / 32 % 4] = tops[i];
    sync_team<1>();
}

__device__ __forceinline__ void store_block(uint4* row, const u32 (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// Takes the running maxima through the round's two tiles, and weighs each key by those after its own tile.
template <int BLOCKS>
__device__ __forceinline__ void weigh(float (&tops)[BLOCKS][2], Stage& stage, const float (&scores)[BLOCKS][4][2]) {
    const int thread = threadIdx.x % ROUND, lane = thread % 32;
    float outer[4], own_tops[BLOCKS][2], decays[BLOCKS][2];
#pragma unroll
    for (int i = 0; i < 4 * (PLANES > 0); ++i) outer[i] = __uint_as_float(stage.scales[1][0][thread - lane + 8 * i + lane / 4]);
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const float4 four = *(const float4*)stage.warp_tops[i / 2 * 8 + lane % 4 * 2 + i % 2];
        float& top = tops[i / 2][i % 2];
        const float between = fmaxf(top, fmaxf(four.x, four.y)), after = fmaxf(between, fmaxf(four.z, four.w));
        own_tops[i / 2][i % 2] = thread < TILE ? between : after;
        decays[i / 2][i % 2] = power_of_two(thread < TILE ? top - between : between - after);
        top = after;
    }
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        u32 plain[4], scaled[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float left = power_of_two(scores[block][i][0] - own_tops[block][0]), right = power_of_two(scores[block][i][1] - own_tops[block][1]);
            plain[i] = to_bf16(left, right);
            if (PLANES) scaled[i] = to_bf16(__fmul_rn(left, outer[i]), __fmul_rn(right, outer[i]));
        }
        store_block(&stage.weights[0][block][thread], plain);
        if (PLANES) store_block(&stage.weights[PLANES > 0][block][thread], scaled);
        if (thread % TILE < 4) *(float2*)&stage.decays[thread / TILE][8 * block + 2 * lane] = make_float2(decays[block][0], decays[block][1]);
        if (thread < 4) *(float2*)&stage.tops[8 * block + 2 * lane] = make_float2(tops[block][0], tops[block][1]);
    }
}

template <int BLOCKS>
__device__ __forceinline__ void score_item(const Arguments& given, const Item& item, Ring& ring) {
    const int lane = threadIdx.x % 32, key = threadIdx.x % ROUND - lane + lane / 4;
    const int least_last = given.positions[item.first_row];
    int lasts[BLOCKS][2];
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) lasts[i / 2][i % 2] = given.positions[item.row(i / 2 * 8 + lane % 4 * 2 + i % 2)];
    await_inputs();
    u32 queries[BLOCKS][DIM / 16][2];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        const int offset = 8 * block + lane / 4;
        const u32* query = (const u32*)(given.rotated + (item.row(offset) * (QUERY_HEADS + 2 * KV_HEADS) + item.head(offset)) * DIM);
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) queries[block][i / 2][i % 2] = query[4 * i + lane % 4];
    }
    float tops[BLOCKS][2];
    for (int first = item.begin; first < item.end; first += ROUND, ring.advance()) {
        Stage& stage = ring.stage();
        float scores[BLOCKS][4][2] = {};
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; ++i)
            if (first % SPAN == 0) tops[i / 2][i % 2] = NO_SCORE;
        wait(stage.fetched, ring.parity);
        if (WIDE && first == 0) score<(WIDE > 0)>(scores, stage, queries);
        else score<false>(scores, stage, queries);
        if (first + ROUND > least_last) {
#pragma unroll
            for (int i = 0; i < 8 * BLOCKS; ++i)
                if (first + key + i / 2 % 4 * 8 > lasts[i / 8][i % 2]) scores[i / 8][i / 2 % 4][i % 2] = __int_as_float(0xff800000);
        }
        share_warp_tops(stage, scores);
        weigh(tops, stage, scores);
        arrive_as_warp(stage.scored);
    }
}

// ---- Summers. In mma's layout a thread has two columns of each block, and one channel of each octet.

struct State {
    float top[2], total[2], sums[OCTETS][2];
};

__device__ __forceinline__ int first_channel(int octet) {
    const int number = threadIdx.x / 32 % 4 * OCTETS + octet;
    return number % PARTS * WORDS + number / PARTS * 8;
}

// Each warp also adds up the weights of one block, in `total`.
template <bool HAS_WIDE, int BLOCKS>
__device__ __forceinline__ void add_values(float (&sums)[BLOCKS][OCTETS][2], float (&total)[2], const Stage& stage) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, pair = lane % 4 * 2, own_block = warp % BLOCKS;
    const int first_chunk = warp * OCTETS / PARTS, first_part = OCTETS < PARTS ? warp % 2 * 2 : 0;
    constexpr int LOADS = (OCTETS + PARTS - 1) / PARTS;
    float same_total[2] = {};
#pragma unroll
    for (int first = 0; first < ROUND; first += 32) {
        u32 words[LOADS][4], scaled[BLOCKS][4], plain[4];
#pragma unroll
        for (int load = 0; load < LOADS; ++load) load_transposed(words[load], stage.rows[1] + chunk_index(first + lane, first_chunk + load));
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) load_transposed(scaled[block], &stage.weights[PLANES > 0][block][first + lane]);
        load_transposed(plain, &stage.weights[0][own_block][first + lane]);
#pragma unroll
        for (int column = 0; column < 2 * (first % TILE == 0); ++column) {
            const float* decays = stage.decays[first / TILE] + pair + column;
            total[column] = __fmul_rn(total[column], decays[8 * own_block]);
#pragma unroll
            for (int i = 0; i < BLOCKS * OCTETS; ++i) sums[i / OCTETS][i % OCTETS][column] = __fmul_rn(sums[i / OCTETS][i % OCTETS][column], decays[i / OCTETS * 8]);
        }
#pragma unroll
        for (int step = 0; step < 2; ++step) {
            u32 values[OCTETS / 2][4];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int key = first + 16 * step + 8 * half + pair;
                const uint2 bytes = PARTS == 4 ? *(const uint2*)&stage.scales[1][(1 + first_chunk / 2) * (PARTS == 4)][key] : uint2{};
#pragma unroll
                for (int octet = 0; octet < OCTETS; ++octet) {
                    const int part = first_part + octet % PARTS;
                    const u32 word = words[octet / PARTS][2 * step + half];
                    const u32 factors = block_factors(__byte_perm(bytes.x, bytes.y, part / 2 ? 0x7632 : 0x5410), octet);
                    u32& value = values[octet / 2][2 * half + octet % 2];
                    value = decoded(word >> 4 * first_part, octet % PARTS, factors);
                    if (HAS_WIDE && first + step + half == 0 && pair < WIDE) {
                        const auto rest = [&](int token) -> u32 { return ((const unsigned short*)stage.wide_rows[1][token])[8 * first_chunk + lane / 4]; };
                        value = widened(part < 2 ? word : rest(pair % 4) | rest(pair % 4 + 1) << 16, octet % 2);
                    }
                }
            }
            multiply_add(total, same_total, {0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80}, plain[2 * step], plain[2 * step + 1]);
#pragma unroll
            for (int i = 0; i < BLOCKS * OCTETS / 2; ++i) {
                const int block = i % BLOCKS, octet = i / BLOCKS * 2;
                multiply_add(sums[block][octet], sums[block][octet + 1], values[octet / 2], scaled[block][2 * step], scaled[block][2 * step + 1]);
            }
        }
    }
}

// Joins the sums of two runs of keys, given their greatest scores.
struct Merger {
    float top, kept, added;

    __device__ Merger(float earlier_top, float later_top)
        : top(fmaxf(earlier_top, later_top)), kept(power_of_two(earlier_top - top)), added(power_of_two(later_top - top)) {}
    __device__ float operator()(float earlier, float later) const { return __fadd_rn(__fmul_rn(earlier, kept), __fmul_rn(later, added)); }
};

__device__ __forceinline__ float inverse(float x) {
    asm("div.full.f32 %0, 0f3F800000, %0;" : "+f"(x));
    return x;
}

// Merges a span's sums into `done`, and clears them.
template <int BLOCKS>
__device__ __forceinline__ void end_span(State (&done)[BLOCKS], float (&sums)[BLOCKS][OCTETS][2], float (&total)[2], Stage& stage) {
    const int warp = threadIdx.x / 32 % 4, pair = threadIdx.x % 4 * 2;
    if (warp < BLOCKS && threadIdx.x % 32 < 4) *(float2*)&stage.totals[8 * warp + pair] = make_float2(total[0], total[1]);
    total[0] = total[1] = 0;
    sync_team<2>();
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        State& state = done[i / 2];
        const int column = i % 2, offset = i / 2 * 8 + pair + column;
        const Merger merged(state.top[column], stage.tops[offset]);
        state.top[column] = merged.top, state.total[column] = merged(state.total[column], stage.totals[offset]);
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            state.sums[octet][column] = merged(state.sums[octet][column], sums[i / 2][octet][column]);
            sums[i / 2][octet][column] = 0;
        }
    }
}

// One of a thread's two columns: as a record for the merging kernel, or else as the result.
__device__ __forceinline__ void store(const Arguments& given, const Item& item, const State& state, int column, long long head) {
    const int channel = threadIdx.x % 32 / 4;
    if (given.records) {
        float* record = given.records + (head * given.most_records + item.record) * RECORD;
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) record[first_channel(octet) + channel] = state.sums[octet][column];
        if (threadIdx.x % ROUND < 4) *(float4*)(record + DIM) = make_float4(state.top[column], state.total[column], item.records, 0);
        return;
    }
    const float factor = inverse(state.total[column]);
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
        given.out[head * DIM + first_channel(octet) + channel] = to_bf16(__fmul_rn(state.sums[octet][column], factor), 0);
}

template <int BLOCKS>
__device__ __forceinline__ void sum_item(const Arguments& given, const Item& item, Ring& ring) {
    State done[BLOCKS];
    float sums[BLOCKS][OCTETS][2] = {}, total[2] = {};
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) done[block] = State{{NO_SCORE, NO_SCORE}};
    await_inputs();
    for (int first = item.begin; first < item.end; first += ROUND, ring.advance()) {
        Stage& stage = ring.stage();
        wait(stage.fetched, ring.parity);
        wait(stage.scored, ring.parity);
        if (WIDE && first == 0) add_values<(WIDE > 0)>(sums, total, stage);
        else add_values<false>(sums, total, stage);
        if ((first + ROUND) % SPAN == 0 || first + ROUND >= item.end) end_span(done, sums, total, stage);
        arrive_as_warp(stage.summed);
    }
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const int offset = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        if (item.first_column + offset < item.columns) store(given, item, done[i / 2], i % 2, item.row(offset) * QUERY_HEADS + item.head(offset));
    }
}

// Without `starts`, each sequence has one row. Without `records`, no task is shared and `out` is written.
extern "C" __global__ void __launch_bounds__(3 * ROUND, 1) cached_attention(
    const unsigned short* rotated, unsigned short* out, float* records, const long long* addresses, const int* page_table,
    const long long* prefix_lengths, const long long* positions, const long long* starts,
    int sequences, int layer, int table_stride, int most_records) {
    extern __shared__ __align__(128) char memory[];
    const Arguments given = {rotated, out, records, addresses + 2 * layer, page_table, prefix_lengths, positions, starts,
                             sequences, table_stride, most_records};
    Ring ring = {(Stage*)memory};
    if (threadIdx.x < SLOTS) {
        const Stage& stage = ring.stages[threadIdx.x];
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 128; mbarrier.init.shared::cta.b64 [%1], 4; mbarrier.init.shared::cta.b64 [%2], 4;"
                     ::"r"(address(&stage.fetched)), "r"(address(&stage.scored)), "r"(address(&stage.summed)) : "memory");
    }
    __syncthreads();
    const int team = __shfl_sync(0xffffffff, threadIdx.x / ROUND, 0);
    if (team == 0) {
        bool is_first = true;
        for_each_item(given, [&](const Item& item) { fetch_item(given, item, ring, is_first), is_first = false; });
    } else if (team == 1) {
        for_each_item(given, [&](const Item& item) {
            if (item.needs_blocks(4)) score_item<MOST_BLOCKS>(given, item, ring);
            else if (item.needs_blocks(2)) score_item<2>(given, item, ring);
            else score_item<1>(given, item, ring);
        });
    } else {
        for_each_item(given, [&](const Item& item) {
            if (item.needs_blocks(4)) sum_item<MOST_BLOCKS>(given, item, ring);
            else if (item.needs_blocks(2)) sum_item<2>(given, item, ring);
            else sum_item<1>(given, item, ring);
        });
    }
    await_inputs();
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warp merges the records of one row's query head, in order.
extern "C" __global__ void __launch_bounds__(128) merge_attention(const float* records, unsigned short* out, int all_heads, int most_records) {
    struct __align__(4 * OCTETS) Channels {
        float sums[OCTETS];
    };
    await_inputs();
    const long long head = min(blockIdx.x * 4 + threadIdx.x / 32, all_heads - 1);
    const int lane = threadIdx.x % 32;
    const float* own = records + head * most_records * RECORD;
    const int count = own[DIM + 2];
    float top = NO_SCORE, total = 0, sums[OCTETS] = {};
    // Several records are read before the first is needed, since each read waits for L2.
    constexpr int AHEAD = 10;
    for (int first = 0; first < count; first += AHEAD) {
        Channels later[AHEAD];
        float2 tops_and_totals[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const float* record = own + min(first + i, count - 1) * RECORD;
            later[i] = ((const Channels*)record)[lane], tops_and_totals[i] = *(const float2*)(record + DIM);
        }
        // Or the compiler would move each read down to its use.
        __syncwarp();
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (first + i >= count) break;
            const Merger merged(top, tops_and_totals[i].x);
            top = merged.top, total = merged(total, tops_and_totals[i].y);
#pragma unroll
            for (int channel = 0; channel < OCTETS; ++channel) sums[channel] = merged(sums[channel], later[i].sums[channel]);
        }
    }
    const float factor = inverse(total);
#pragma unroll
    for (int pair = 0; pair < OCTETS / 2; ++pair)
        ((u32*)(out + head * DIM))[lane * OCTETS / 2 + pair] = to_bf16(__fmul_rn(sums[2 * pair], factor), __fmul_rn(sums[2 * pair + 1], factor));
}

// Attention of new tokens over the paged cache. It repeats kernels/decoding.py operation for operation, but keeps
// every multiprocessor reading the cache however few sequences there are.
//
// Each multiprocessor has one program with several teams, which hide each other's waits. A team takes an equal share
// of all spans. One of its warps fetches tiles of keys and values into shared memory, and four attend to them: each
// scores a quarter of the keys, and then sums a quarter of the channels. Each span gives a record, which a second
// kernel merges.
// A column is one query head of one new token, and a block is eight of them.
// A row of the cache is 16-bit words, and word c holds the channels c, c + WORDS, ... of PARTS parts.
//
// The host defines DIM, QUERY_HEADS, KV_HEADS, PARTS, PAGE_ROWS, WIDE, SPAN, TEAMS, SLOTS, MOST_BLOCKS and SCORE_FACTOR.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int TILE = 64, PAGE = 16, GROUP = QUERY_HEADS / KV_HEADS, MOST_COLUMNS = 8 * MOST_BLOCKS;
constexpr int WORDS = DIM / PARTS, CHUNKS = WORDS / 8;  // of 16 bytes
constexpr int PLANES = PARTS == 4 ? 1 + DIM / 64 : PARTS - 1;  // of scales: the outer one, then the blocks'
constexpr int OCTETS = DIM / 32;  // runs of eight channels that a warp sums
constexpr int RECORD = DIM + 4;  // floats: the sums, the greatest score, the total, and padding
constexpr int PREFETCHED_PAGES = 12;
constexpr float NO_SCORE = -0x1p126f;

// What a team's fetching warp tells the others about the stages that follow.
struct __align__(16) Order {
    int begin, end, record;  // one span of keys
    short blocks;  // 0 after the last span
    bool has_new_queries, extends_record;
};

struct Columns {
    int lasts[32];  // the last key that each one sees
    int heads[32];  // among those of all rows, or -1 where a column only pads its block
};

// Aligned, so that the swizzle of its rows holds.
struct __align__(128) Stage {
    // Keys, then values. A span with new queries begins with a stage that holds those instead, and their columns.
    uint4 rows[2][TILE * CHUNKS];
    union {
        u32 scales[2][PLANES ? PLANES : 1][TILE];
        Columns columns;
    };
    uint4 wide_rows[2][WIDE ? 4 : 1][WIDE ? 4 : 1];  // a wide token's last two quarters
    Order order;  // in a span's first stage
};

struct Team {
    Stage stages[SLOTS];
    uint4 queries[MOST_BLOCKS][DIM / 32][32];  // each lane's part of mma's operand, for two steps
    // A block's BF16 weights for each key: as they are, and then times the value's outer scale.
    uint4 weights[PLANES ? 2 : 1][MOST_BLOCKS][TILE];
    float warp_tops[MOST_COLUMNS][4];
    Columns columns;
    u64 fetched[8], read[8];  // barriers, by slot
};

struct Arguments {
    const unsigned short* rotated;
    float* records;
    const long long* addresses;
    const int* page_table;
    const long long *prefix_lengths, *positions, *starts;
    int sequences, table_stride, most_records;
};

// One span of keys, for some of the columns of one sequence and KV head.
struct Item {
    int sequence, first_row, last, kv_head, first_column, columns, begin, record;
    bool has_new_queries, extends_record;

    __device__ int end() const { return min(begin + SPAN, last + 1); }
    // 1, 2 or 4, and no other number, for a quick compilation.
    __device__ short blocks() const { return min(columns - first_column > 16 ? 4 : columns - first_column > 8 ? 2 : 1, MOST_BLOCKS); }
    __device__ bool has_column(int offset) const { return first_column + offset < columns; }
    // Past the run's end its last column repeats.
    __device__ u32 column(int offset) const { return min(first_column + offset, columns - 1); }
    __device__ int row(int offset) const { return first_row + column(offset) / GROUP; }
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

// kernels/cache_reading.py explains the next three. Here a byte is first extended by its sign, which saves a step.
__device__ __forceinline__ u32 widened(u32 words, int part) {
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(words), "r"(part ? 0xb391 : 0xa280));
    return times(extended << 4 & 0x87f087f0, 0x7b807b80);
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

__device__ __forceinline__ void wait(const u64& barrier, int parity) {
    u32 is_done;
    do {
        asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
                     : "=r"(is_done) : "r"(address(&barrier)), "r"(parity) : "memory");
    } while (!is_done);
}

__device__ __forceinline__ void arrive(u64& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}

// Where a warp is among its team's stages. Each barrier completes once for every turn around them.
struct Ring {
    Team& team;
    int number, slot = 0, parity = 0;

    __device__ Stage& stage() const { return team.stages[slot]; }
    __device__ void advance() {
        if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
    // These are for the warp that fetches.
    __device__ void await_room() const { wait(team.read[slot], parity ^ 1); }
    __device__ void hand_over() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(&team.fetched[slot])) : "memory");
        __syncwarp();
        if (threadIdx.x % 32 == 0) arrive(team.fetched[slot]);
        advance();
    }
    // And these for the four that attend.
    __device__ void await_stage() const { wait(team.fetched[slot], parity); }
    __device__ void sync() const { asm volatile("bar.sync %0, 128;" ::"r"(1 + number) : "memory"); }
    __device__ void sync_and_release() {
        sync();
        if (threadIdx.x % 128 == 0) arrive(team.read[slot]);
        advance();
    }
};

// ---- Sharing the work

// A sequence's rows. A task is one KV head with up to MOST_COLUMNS columns.
struct Run {
    int first_row, columns, last, tasks;

    // From timings on an H200.
    __device__ int tile_cost() const { return min(columns, MOST_COLUMNS) > 16 ? 15 : min(columns, MOST_COLUMNS) > 8 ? 10 : 8; }
    __device__ int task_cost() const { return (last / TILE + 1) * tile_cost(); }
};

__device__ __forceinline__ Run run_of(const Arguments& given, int sequence) {
    if (sequence >= given.sequences) return {};
    const int first_row = given.starts ? given.starts[sequence] : sequence;
    const int rows = given.starts ? given.starts[sequence + 1] - first_row : 1;
    const int last = rows ? given.positions[first_row + rows - 1] : 0;
    return {first_row, rows * GROUP, last, (rows * GROUP + MOST_COLUMNS - 1) / MOST_COLUMNS * KV_HEADS};
}

// All tasks' costs are laid end to end, and a team takes the records that begin in its part of that.
template <class Function>
__device__ __forceinline__ void for_each_item(const Arguments& given, int team, Function function) {
    const int lane = threadIdx.x % 32;
    int total = 0;
#pragma unroll 4
    for (int sequence = lane; sequence < given.sequences; sequence += 32) {
        const Run run = run_of(given, sequence);
        total += run.tasks * run.task_cost();
    }
    const u32 all = __reduce_add_sync(0xffffffff, total), teams = gridDim.x * TEAMS;
    const auto border = [&](u32 part) -> int { return all / teams * part + all % teams * part / teams; };
    const int low = border(blockIdx.x * TEAMS + team), high = border(blockIdx.x * TEAMS + team + 1);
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
        const int span_cost = SPAN / TILE * run.tile_cost(), spans = run.last / SPAN + 1;
        // The first record also takes the spans for which there is no room.
        const int excess = max(spans - given.most_records, 0);
        for (int task = max(low - offset, 0) / run.task_cost(); task < run.tasks; ++task) {
            const int start = offset + task * run.task_cost();
            if (start >= high) break;
            const int first_span = start >= low ? 0 : max((low - start + span_cost - 1) / span_cost, excess + 1);
#pragma unroll 1
            for (int span = first_span; span < spans && (span <= excess || start + span * span_cost < high); ++span) {
                Item item = {sequence, run.first_row, run.last, task % KV_HEADS, task / KV_HEADS * MOST_COLUMNS, run.columns,
                             span * SPAN, max(span - excess, 0), span == first_span, 0 < span && span <= excess};
                function(item);
            }
        }
        offset += run.tasks * run.task_cost();
    }
}

// ---- Fetching

// It is read once, so L2 should rather keep the records.
__device__ __forceinline__ void copy_chunk(uint4* target, const uint4* source) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address(target)), "l"(source), "l"(policy) : "memory");
}

__device__ __forceinline__ void copy_word(void* target, const void* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address(target)), "l"(source) : "memory");
}

__device__ __forceinline__ void fetch_queries(const Arguments& given, const Item& item, Stage& stage) {
    const int lane = threadIdx.x % 32;
    constexpr int QUERY_CHUNKS = DIM / 8;
    const int own_query = item.row(lane) * (QUERY_HEADS + 2 * KV_HEADS) + item.head(lane);
#pragma unroll 4
    for (int chunk = lane; chunk < 8 * QUERY_CHUNKS * item.blocks(); chunk += 32) {
        const long long query = __shfl_sync(0xffffffff, own_query, chunk / QUERY_CHUNKS);
        copy_chunk((uint4*)stage.rows + chunk, (const uint4*)given.rotated + query * QUERY_CHUNKS + lane % QUERY_CHUNKS);
    }
    copy_word(&stage.columns.lasts[lane], &given.positions[item.row(lane)]);
    stage.columns.heads[lane] = item.has_column(lane) ? item.row(lane) * QUERY_HEADS + item.head(lane) : -1;
}

// Lane i holds the page of the span's i-th run of 16 places. A prefix that ends within a page pushes one more in.
struct SpanPages {
    int prefix_length, last, first_page, held, extra;

    __device__ SpanPages(const Arguments& given, const Item& item) : prefix_length(given.prefix_lengths[item.sequence]), last(item.last) {
        static_assert(SPAN <= 32 * PAGE);
        const int* pages = given.page_table + (long long)item.sequence * given.table_stride;
        first_page = place(item.begin) / PAGE;
        held = pages[min(first_page + threadIdx.x % 32, place(last) / PAGE)];
        extra = pages[min(first_page + 32, place(last) / PAGE)];
    }
    // Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
    __device__ u32 place(int position) const {
        return min(position, last) + (min(position, last) < prefix_length ? 0 : -prefix_length & (PAGE - 1));
    }
    __device__ int page_at(u32 place) const {
        const int index = place / PAGE - first_page, page = __shfl_sync(0xffffffff, held, index);
        return index < 32 ? page : extra;
    }
};

__device__ __forceinline__ void fetch_item(const Arguments& given, const Item& item, Ring& ring, bool is_first) {
    const int lane = threadIdx.x % 32;
    const uint4* entries = (const uint4*)given.addresses[0];
    const u32* scales = (const u32*)given.addresses[1];
    constexpr int TO_VALUES = KV_HEADS * PAGE_ROWS * CHUNKS;
    const SpanPages pages(given, item);
    if (is_first) {
        // L2 stays true to what the kernel before is still writing.
        const uint4* page = entries + (long long)(pages.held * 2 * KV_HEADS + item.kv_head) * (PAGE_ROWS * CHUNKS);
        if (lane < PREFETCHED_PAGES && item.begin + lane * PAGE < item.end())
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %2; cp.async.bulk.prefetch.L2.global [%1], %2;"
                         ::"l"(page), "l"(page + TO_VALUES), "n"(PAGE * CHUNKS * 16));
        await_inputs();
    }
    ring.await_room();
    if (lane == 0) ring.stage().order = {item.begin, item.end(), item.record, item.blocks(), item.has_new_queries, item.extends_record};
    if (item.has_new_queries) {
        fetch_queries(given, item, ring.stage());
        ring.hand_over();
    }
    for (int first = item.begin; first < item.end(); first += TILE) {
        Stage& stage = ring.stage();
        ring.await_room();
#pragma unroll 1
        for (int half = 0; half < TILE; half += 32) {
            const int key = half + lane;
            const u32 place = pages.place(first + key);
            const int page_head = pages.page_at(place) * 2 * KV_HEADS + item.kv_head, own_row = page_head * PAGE_ROWS + place % PAGE;
            // Neighbouring lanes take neighbouring chunks, which reads whole lines.
            constexpr int SHARERS = CHUNKS < 8 ? CHUNKS : 8;
#pragma unroll
            for (int turn = 0; turn < SHARERS; ++turn) {
                const int row = turn * (32 / SHARERS) + lane / SHARERS;
                const uint4* source = entries + (long long)__shfl_sync(0xffffffff, own_row, row) * CHUNKS + lane % SHARERS;
#pragma unroll
                for (int i = 0; i < 2 * CHUNKS / SHARERS; ++i)
                    copy_chunk(stage.rows[i % 2] + half * CHUNKS + chunk_index(row, i / 2 * SHARERS + lane % SHARERS),
                               source + i % 2 * TO_VALUES + i / 2 * SHARERS);
            }
#pragma unroll
            for (int i = 0; i < 2 * PLANES; ++i)
                copy_word(&stage.scales[i % 2][i / 2][key], scales + (page_head * PLANES * PAGE + place % PAGE) + (i % 2 * KV_HEADS * PLANES + i / 2) * PAGE);
            if (WIDE && first + key < WIDE) {
#pragma unroll
                for (int i = 0; i < 2 * CHUNKS * (WIDE > 0); ++i)
                    copy_chunk(&stage.wide_rows[i % 2][key % 4][i / 2], entries + (long long)(own_row + PAGE) * CHUNKS + i % 2 * TO_VALUES + i / 2);
            }
        }
        ring.hand_over();
    }
}

// ---- Attending. In mma's layout a thread has two columns of each block. Of scores it has two keys that lie eight
// apart, and of sums one channel of each octet.

template <int BLOCKS>
struct State {
    float tops[BLOCKS][2], sums[BLOCKS][OCTETS][2];
    float total[2];  // of the weights, for one block in each warp
};

// The warp's channels of a tile's values, as mma's operands for four steps.
typedef u32 Values[TILE / 16][OCTETS / 2][4];

__device__ __forceinline__ int own_warp() { return threadIdx.x / 32 % 4; }

__device__ __forceinline__ int own_key() { return own_warp() * 16 + threadIdx.x % 32 / 4; }

__device__ __forceinline__ int own_column(int block, int which) { return 8 * block + threadIdx.x % 4 * 2 + which; }

__device__ __forceinline__ int first_channel(int octet) {
    const int number = own_warp() * OCTETS + octet;
    return number % PARTS * WORDS + number / PARTS * 8;
}

__device__ __forceinline__ void load_matrices(u32 (&words)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address(row)) : "memory");
}

// Each warp moves one block out of the ring.
__device__ __forceinline__ void keep_queries(Ring& ring, int blocks) {
    const int lane = threadIdx.x % 32, block = own_warp();
    // Another warp may still be storing the last span's record.
    ring.sync();
    if (block < blocks) {
#pragma unroll
        for (int i = 0; i < DIM / 32; ++i) {
            u32 words[4];
            load_matrices(words, (const uint4*)ring.stage().rows + (8 * block + lane % 8) * (DIM / 8) + 4 * i + lane / 8);
            ring.team.queries[block][i][lane] = make_uint4(words[0], words[1], words[2], words[3]);
        }
    }
    if (block == 3) ring.team.columns.lasts[lane] = ring.stage().columns.lasts[lane], ring.team.columns.heads[lane] = ring.stage().columns.heads[lane];
    ring.sync_and_release();
}

template <bool HAS_WIDE, int BLOCKS>
__device__ __forceinline__ void score(float (&scores)[BLOCKS][2][2], const Stage& stage, const Team& team) {
    const int lane = threadIdx.x % 32, key = own_key();
    u32 words[CHUNKS / 2][4];
#pragma unroll
    for (int pair = 0; pair < CHUNKS / 2; ++pair)
        load_matrices(words[pair], stage.rows[0] + chunk_index(16 * own_warp() + lane % 16, 2 * pair + lane / 16));
    uint4 queries[BLOCKS];
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
        const int part = step / (CHUNKS / 2), pair = step % (CHUNKS / 2);
        u32 keys[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 word = words[pair][i], bytes = PARTS == 4 ? stage.scales[0][(1 + pair) * (PARTS == 4)][key + i % 2 * 8] : 0;
            keys[i] = decoded(word, part, doubled_half(block_factors(bytes, part), part / 2));
            if (HAS_WIDE && i % 2 == 0 && key < WIDE)
                keys[i] = widened(part < 2 ? word : ((const u32*)stage.wide_rows[0][key % 4])[8 * pair + 2 * i + lane % 4], part % 2);
        }
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
            uint4& own = queries[block];
            if (step % 2 == 0) own = team.queries[block][step / 2][lane];
            multiply_add(scores[block][0], scores[block][1], keys, step % 2 ? own.z : own.x, step % 2 ? own.w : own.y);
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * BLOCKS; ++i) {
        float& value = scores[i / 4][i / 2 % 2][i % 2];
        if (PLANES) value = __fmul_rn(value, __uint_as_float(stage.scales[0][0][key + i / 2 % 2 * 8]));
        value = __fmul_rn(value, SCORE_FACTOR);
    }
}

template <bool HAS_WIDE>
__device__ __forceinline__ void load_values(Values& values, const Stage& stage) {
    const int lane = threadIdx.x % 32, warp = own_warp(), pair = lane % 4 * 2;
    const int first_chunk = warp * OCTETS / PARTS, first_part = OCTETS < PARTS ? warp % 2 * 2 : 0;
    constexpr int LOADS = (OCTETS + PARTS - 1) / PARTS;
#pragma unroll
    for (int first = 0; first < TILE; first += 32) {
        u32 words[LOADS][4];
#pragma unroll
        for (int load = 0; load < LOADS; ++load) load_transposed(words[load], stage.rows[1] + chunk_index(first + lane, first_chunk + load));
#pragma unroll
        for (int eighth = 0; eighth < 4; ++eighth) {
            const int key = first + 8 * eighth + pair;
            const uint2 bytes = PARTS == 4 ? *(const uint2*)&stage.scales[1][(1 + first_chunk / 2) * (PARTS == 4)][key] : uint2{};
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet) {
                const int part = first_part + octet % PARTS;
                const u32 word = words[octet / PARTS][eighth];
                const u32 factors = block_factors(__byte_perm(bytes.x, bytes.y, part / 2 ? 0x7632 : 0x5410), octet);
                u32& value = values[first / 16 + eighth / 2][octet / 2][eighth % 2 * 2 + octet % 2];
                value = decoded(word >> 4 * first_part, octet % PARTS, factors);
                if (HAS_WIDE && first + eighth == 0 && pair < WIDE) {
                    const auto rest = [&](int token) -> u32 { return ((const unsigned short*)stage.wide_rows[1][token])[8 * first_chunk + lane / 4]; };
                    value = widened(part < 2 ? word : rest(pair % 4) | rest(pair % 4 + 1) << 16, octet % 2);
                }
            }
        }
    }
}

// In this function and the next, each step is taken for all blocks at once, so that their waits overlap.
template <int BLOCKS>
__device__ __forceinline__ void share_warp_tops(Team& team, const float (&scores)[BLOCKS][2][2]) {
    // The first exchange leaves each lane one of a block's two columns, which halves the others.
    const int lane = threadIdx.x % 32, kept = lane / 4 % 2;
    float tops[BLOCKS];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        const float left = fmaxf(scores[block][0][0], scores[block][1][0]), right = fmaxf(scores[block][0][1], scores[block][1][1]);
        tops[block] = fmaxf(kept ? right : left, __shfl_xor_sync(0xffffffff, kept ? left : right, 4));
    }
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) tops[i % BLOCKS] = fmaxf(tops[i % BLOCKS], __shfl_xor_sync(0xffffffff, tops[i % BLOCKS], 8 << i / BLOCKS));
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
        if (lane < 8) team.warp_tops[own_column(block, kept)][own_warp()] = tops[block];
}

// Takes the state to the tile's maxima, and shares the weights of the warp's keys.
template <int BLOCKS>
__device__ __forceinline__ void weigh(State<BLOCKS>& state, Team& team, const float (&scores)[BLOCKS][2][2], const float (&outer)[2]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const int block = i / 2, column = i % 2;
        const float4 four = *(const float4*)team.warp_tops[own_column(block, column)];
        const float top = fmaxf(fmaxf(fmaxf(state.tops[block][column], four.x), four.y), fmaxf(four.z, four.w));
        const float decay = power_of_two(state.tops[block][column] - top);
        state.tops[block][column] = top;
        if (own_warp() % BLOCKS == block) state.total[column] = __fmul_rn(state.total[column], decay);
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) state.sums[block][octet][column] = __fmul_rn(state.sums[block][octet][column], decay);
    }
    u32 plain[BLOCKS][2], scaled[BLOCKS][2];
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const int block = i / 2, key = i % 2;
        const float left = power_of_two(scores[block][key][0] - state.tops[block][0]), right = power_of_two(scores[block][key][1] - state.tops[block][1]);
        plain[block][key] = to_bf16(left, right);
        scaled[block][key] = PLANES ? to_bf16(__fmul_rn(left, outer[key]), __fmul_rn(right, outer[key])) : plain[block][key];
    }
    const u32 rows = address(&team.weights[PLANES ? lane / 16 : 0][0][16 * own_warp() + lane % 16]);
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(rows + block * TILE * 16), "r"(plain[block][0]), "r"(plain[block][1]), "r"(scaled[block][0]), "r"(scaled[block][1]) : "memory");
}

template <int BLOCKS>
__device__ __forceinline__ void add_values(State<BLOCKS>& state, const Values& values, const Team& team) {
    const int lane = threadIdx.x % 32;
    float same_total[2] = {};
#pragma unroll
    for (int first = 0; first < TILE; first += 32) {
        u32 scaled[BLOCKS][4], plain[4];
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) load_transposed(scaled[block], &team.weights[PLANES > 0][block][first + lane]);
        load_transposed(plain, &team.weights[0][own_warp() % BLOCKS][first + lane]);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
            multiply_add(state.total, same_total, {0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80}, plain[2 * step], plain[2 * step + 1]);
#pragma unroll
            for (int i = 0; i < BLOCKS * OCTETS / 2; ++i) {
                const int block = i % BLOCKS, octet = i / BLOCKS * 2;
                multiply_add(state.sums[block][octet], state.sums[block][octet + 1], values[first / 16 + step][octet / 2],
                             scaled[block][2 * step], scaled[block][2 * step + 1]);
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

template <int BLOCKS>
__device__ __forceinline__ void store_record(const Arguments& given, const Order& order, State<BLOCKS>& state, const Ring& ring) {
    const int channel = threadIdx.x % 32 / 4;
    int heads[BLOCKS][2];
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) heads[i / 2][i % 2] = ring.team.columns.heads[own_column(i / 2, i % 2)];
    const auto record_of = [&](int head) { return given.records + u32(head * given.most_records + order.record) * RECORD; };
    if (order.extends_record) {
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; ++i) {
            const int block = i / 2, column = i % 2;
            if (heads[block][column] < 0) continue;
            const float* earlier = record_of(heads[block][column]);
            const Merger merged(earlier[DIM], state.tops[block][column]);
            state.tops[block][column] = merged.top;
            if (own_warp() == block) state.total[column] = merged(earlier[DIM + 1], state.total[column]);
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet)
                state.sums[block][octet][column] = merged(earlier[first_channel(octet) + channel], state.sums[block][octet][column]);
        }
        ring.sync();
    }
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) {
        const int block = i / 2, column = i % 2;
        if (heads[block][column] < 0) continue;
        float* record = record_of(heads[block][column]);
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) record[first_channel(octet) + channel] = state.sums[block][octet][column];
        if (own_warp() == block && channel == 0) *(float2*)(record + DIM) = make_float2(state.tops[block][column], state.total[column]);
    }
}

template <bool HAS_WIDE, int BLOCKS>
__device__ __forceinline__ void attend_tile(State<BLOCKS>& state, Ring& ring, int first, bool is_masked) {
    Team& team = ring.team;
    const Stage& stage = ring.stage();
    float scores[BLOCKS][2][2] = {}, outer[2];
    ring.await_stage();
    score<HAS_WIDE>(scores, stage, team);
    if (is_masked) {
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; ++i)
            if (first + own_key() + i / 2 % 2 * 8 > team.columns.lasts[own_column(i / 4, i % 2)]) scores[i / 4][i / 2 % 2][i % 2] = __int_as_float(0xff800000);
    }
    share_warp_tops(team, scores);
    Values values;
    load_values<HAS_WIDE>(values, stage);
#pragma unroll
    for (int i = 0; i < 2; ++i) outer[i] = PLANES ? __uint_as_float(stage.scales[1][0][own_key() + 8 * i]) : 1;
    ring.sync_and_release();
    weigh(state, team, scores, outer);
    ring.sync();
    add_values(state, values, team);
}

template <int BLOCKS>
__device__ __forceinline__ void attend_span(const Arguments& given, const Order& order, Ring& ring) {
    State<BLOCKS> state = {};
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS; ++i) state.tops[i / 2][i % 2] = NO_SCORE;
    const int least_last = ring.team.columns.lasts[0];
    int first = order.begin;
    if (WIDE && first == 0) attend_tile<(WIDE > 0)>(state, ring, 0, true), first += TILE;
#pragma unroll 1
    for (; first < order.end; first += TILE) attend_tile<false>(state, ring, first, first + TILE > least_last);
    store_record(given, order, state, ring);
}

// Without `starts`, each sequence has one row.
extern "C" __global__ void __launch_bounds__(128 * (TEAMS + 1), 1) cached_attention(
    const unsigned short* rotated, float* records, const long long* addresses, const int* page_table,
    const long long* prefix_lengths, const long long* positions, const long long* starts,
    int sequences, int layer, int table_stride, int most_records) {
    extern __shared__ __align__(128) char memory[];
    const Arguments given = {rotated, records, addresses + 2 * layer, page_table, prefix_lengths, positions, starts,
                             sequences, table_stride, most_records};
    const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
    const bool fetches = warp >= 4 * TEAMS;
    const int number = fetches ? warp - 4 * TEAMS : warp / 4;
    // A spare warp asks for the small tables at once, which the others would wait for one after another.
    if (number == TEAMS && threadIdx.x % 32 * 16 < sequences)
        asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1]; prefetch.global.L2 [%2];"
                     ::"l"(positions + threadIdx.x % 32 * 16), "l"(prefix_lengths + threadIdx.x % 32 * 16), "l"(given.addresses));
    Ring ring = {((Team*)memory)[number], number};
    // `fetched` counts 33 arrivals from hand_over(): each lane's copies, and then the first lane itself.
    if (fetches && number < TEAMS && threadIdx.x % 32 < SLOTS)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 33; mbarrier.init.shared::cta.b64 [%1], 1;"
                     ::"r"(address(&ring.team.fetched[threadIdx.x % 32])), "r"(address(&ring.team.read[threadIdx.x % 32])) : "memory");
    __syncthreads();
    if (fetches) {
        if (number >= TEAMS) return;
        bool is_first = true;
        for_each_item(given, number, [&](const Item& item) { fetch_item(given, item, ring, is_first), is_first = false; });
        ring.await_room();
        ring.stage().order.blocks = 0;
        ring.hand_over();
        await_inputs();
        asm volatile("cp.async.wait_all;" ::: "memory");
        return;
    }
    await_inputs();
    while (true) {
        ring.await_stage();
        const Order order = ring.stage().order;
        if (order.blocks == 0) return;
        if (order.has_new_queries) keep_queries(ring, order.blocks);
        if (MOST_BLOCKS >= 4 && order.blocks == 4) attend_span<MOST_BLOCKS>(given, order, ring);
        else if (MOST_BLOCKS >= 2 && order.blocks == 2) attend_span<2>(given, order, ring);
        else attend_span<1>(given, order, ring);
    }
}

// A warp merges the records of one row's query head, in order.
extern "C" __global__ void __launch_bounds__(128) merge_attention(
    const float* records, const long long* positions, unsigned short* out, int all_heads, int most_records) {
    struct __align__(4 * OCTETS) Channels {
        float sums[OCTETS];
    };
    const int head = min(blockIdx.x * 4 + threadIdx.x / 32, all_heads - 1), lane = threadIdx.x % 32;
    const float* own = records + (long long)head * most_records * RECORD;
    // Its run may have more, but this row sees nothing of those.
    int count = min(int(positions[head / QUERY_HEADS]) / SPAN + 1, most_records);
    asm volatile("" : "+r"(count));
    await_inputs();
    float top = NO_SCORE, total = 0, sums[OCTETS] = {};
    // Several records are read before the first is needed, since each read waits for L2.
    constexpr int AHEAD = 18;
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
        ((u32*)(out + (long long)head * DIM))[lane * OCTETS / 2 + pair] = to_bf16(__fmul_rn(sums[2 * pair], factor), __fmul_rn(sums[2 * pair + 1], factor));
}

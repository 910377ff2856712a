"""Bringing a tile's codes, scales and x to shared memory, which the last FEEDERS threads do.

Lanes take RUN neighbouring codes of a row each, so four lanes take a step of 4 RUN. Weights stay
as they are stored, and it is x that is put in the order in which lanes decode them.
"""

STAGE = r"""
constexpr int FEEDERS = 128, WORKERS = THREADS - FEEDERS, STEP = 4 * RUN;
constexpr int BLOCK = GROUP ? GROUP : DEPTH;
static_assert(RUN == 8 || RUN == 16 || RUN * BITS == 128, "a run is 8 codes to 16 bytes");
static_assert(DEPTH >= 128 && (DEPTH & (DEPTH - 1)) == 0, "places are found by flipping bits");

template <int N> struct alignas(N < 4 ? 4 * N : 16) Words {
    u32 words[N];
};

// DEPTH positions of a tile. Past the length, codes, x and scales are zeros.
struct alignas(BY_WARPGROUPS ? 1024 : 128) Stage {
    static constexpr int CODE_PIECES = DEPTH * BITS / 128, X_PIECES = DEPTH / 8;  // Of 16 bytes.

    u8 x[TOKENS * X_PIECES * 16], codes[ROWS * CODE_PIECES * 16];
    u8 scales[ROWS * (SCALE_PITCH + OFFSET_PITCH) + !GROUP];

    u8* offsets() { return scales + ROWS * SCALE_PITCH; }

    // Pieces are shuffled within a line, so that lanes read from different banks.
    static constexpr u32 code_place(u32 row, u32 piece) {
        constexpr int WORDS = RUN * BITS / 32;
        u32 flips = CODE_PIECES < 8 ? row / 2 * WORDS % 4 : row * WORDS % 8;
        return 16 * (row * CODE_PIECES + (piece ^ flips));
    }

    static constexpr u32 x_place(u32 token, u32 piece) {
        return 16 * ((piece / 8 * TOKENS + token) * 8 + (piece ^ token) % 8);
    }

    // Places add so, if their lines have no bit in common, nor their pieces.
    template <typename Address> static Address at(Address lines, u32 own, u32 constant) {
        return lines + (own ^ constant % 128) + constant / 128 * 128;
    }

    // Within a step of x, the piece that holds pair i of the j-th eight of each lane's run.
    static constexpr u32 paired_piece(u32 j, u32 i) { return i / 2 * (RUN / 4) + 2 * j + i % 2; }

    // Scales are copied in whole words, so SKEWED ones start some bytes into the first.
    Block block(const Product& product, const Tile& tile, u32 start, int row, u32 group) {
        u32 first = product.scale_index(tile.expert, tile.first_row + row, start / BLOCK);
        const u8* own = scales + row * SCALE_PITCH + (SKEWED ? first * SCALE_BYTES % 4 : 0);
        return {scale_bits(own + group * SCALE_BYTES, 0),
                HAS_OFFSET ? *(float*)(offsets() + row * OFFSET_PITCH + group * 4) : 0};
    }
};
"""

FEED = r"""
// `valid` bytes and then zeros, from a multiple of ALIGNMENT. Below 4 it cannot be left to run.
template <int BYTES, int ALIGNMENT> inline void copy_part(u8* target, const u8* source, int valid) {
    if constexpr (ALIGNMENT >= 4) {
        #pragma unroll
        for (int at = 0; at < BYTES; at += ALIGNMENT)
            copy_part_later<ALIGNMENT>(shared_address(target) + at, source + at,
                                       max(min(valid - at, ALIGNMENT), 0));
    } else {
        Words<BYTES / 4> part = {};
        #pragma unroll
        for (int at = 0; at < BYTES; at += ALIGNMENT) {
            u32 unit = at >= valid ? 0 : ALIGNMENT == 2 ? *(const u16*)(source + at) : source[at];
            part.words[at / 4] |= unit << at % 4 * 8;
        }
        *(Words<BYTES / 4>*)target = part;
    }
}

constexpr int next_power_of_two(int count) {
    return count < 2 ? 1 : 2 * next_power_of_two((count + 1) / 2);
}

// How feeders share LINES lines of PIECES pieces: each takes one piece of every APART-th line.
template <int LINES, int PIECES> struct Share {
    static constexpr int WIDE = next_power_of_two(PIECES), APART = FEEDERS / WIDE;
    static constexpr int TURNS = (LINES + APART - 1) / APART;

    static int line() { return (threadIdx.x - WORKERS) / WIDE; }
    static int piece() { return (threadIdx.x - WORKERS) % WIDE; }

    // `work` is given each turn, and how many lines that is beyond the first.
    template <typename Work> static void each_turn(Work work) {
        if (!PIECES || (WIDE > PIECES && piece() >= PIECES)) return;
        #pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            if ((turn + 1) * APART <= LINES || turn * APART + line() < LINES)
                work(turn, turn * APART);
    }
};

// Copies lines of codes or of x, which are `length` bytes long, from byte `start` on.
template <int LINES, int PIECES, int ALIGNMENT, u32 (*PLACE)(u32, u32)> struct LineFeed {
    using Own = Share<LINES, PIECES>;
    const u8* source;
    u32 pitch, place = PLACE(Own::line(), Own::piece());
    int bytes_left, lines_left;

    LineFeed(const u8* first, u32 pitch, int lines, int length, int start) : pitch(pitch) {
        start += 16 * Own::piece();
        source = first + (u64)Own::line() * pitch + start;
        bytes_left = length - start, lines_left = lines - Own::line();
    }

    void fill(u8* lines) {
        int limit = bytes_left > 0 ? lines_left : 0;
        const u8* from = source;
        Own::each_turn([&](int, int line) {
            u32 further = PLACE(line, 0);
            if (ALIGNMENT == 16)
                copy_later(Stage::at(shared_address(lines), place, further), from, line < limit);
            else
                copy_part<16, ALIGNMENT>(Stage::at(lines, place, further), from,
                                         line < limit ? bytes_left : 0);
            from += (u64)pitch * Own::APART;
        });
        source += 16 * PIECES, bytes_left -= 16 * PIECES;
    }
};

// Copies PITCH bytes of each row's scales, in either layout, or of its offsets. Each is SIZE bytes.
template <int SIZE, int PITCH, int ALIGNMENT, bool IS_SKEWED> struct ScaleFeed {
    static constexpr int PIECE = ALIGNMENT < 4 ? 4 : ALIGNMENT;
    using Own = Share<ROWS, PITCH / PIECE>;
    const u8* rows[Own::TURNS];

    ScaleFeed(const Product& product, const Tile& tile, int slot) {
        Own::each_turn([&](int turn, int line) {
            i64 row = tile.first_row + min(line + Own::line(), tile.rows - 1);
            i64 index = product.scale_index(tile.expert, row, 0);
            rows[turn] = product.operands.array<u8>(slot) + SIZE * index;
        });
    }

    const u8* source(const Product& product, int turn, int byte) const {
        if (ORDER == ROW_MAJOR) return rows[turn] + byte;
        return rows[turn] + SIZE * product.scale_index(0, 0, (u32)byte / SIZE);
    }

    static u8* target(u8* lines, int line) {
        return lines + (line + Own::line()) * PITCH + Own::piece() * PIECE;
    }

    void fetch(const Product& product, u32 start) const {
        Own::each_turn([&](int turn, int) {
            fetch_to_cache(source(product, turn, start / BLOCK * SIZE));
        });
    }

    void fill(u8* lines, const Product& product, u32 start) const {
        int first = start / BLOCK * SIZE + Own::piece() * PIECE;
        const u8* end = product.operands.array<u8>(STRAIGHT_SCALE) +
                        SIZE * product.scale_index(product.experts, 0, 0);
        Own::each_turn([&](int turn, int line) {
            int byte = first - (IS_SKEWED ? ((u32)(u64)rows[turn] + first) % 4 : 0);
            int valid = (int)product.groups * SIZE - byte;
            const u8* from = source(product, turn, byte);
            // A word is read whole, however little of it is valid, and the last may stick out.
            u8* to = target(lines, line);
            if (IS_SKEWED && from + PIECE > end) copy_part<PIECE, 1>(to, from, valid);
            else copy_part<PIECE, ALIGNMENT>(to, from, valid);
        });
    }

    // Whether any byte that this thread copied is 128 or more.
    static bool has_top_bit(u8* lines) {
        u32 seen = 0;
        Own::each_turn([&](int, int line) {
            Words<PIECE / 4> own = *(Words<PIECE / 4>*)target(lines, line);
            for (u32 word : own.words) seen |= word;
        });
        return seen & 0x80808080;
    }
};

// Fills stages in order, from position `start` on.
struct Feed {
    LineFeed<ROWS, Stage::CODE_PIECES, CODE_ALIGNMENT, Stage::code_place> codes;
    LineFeed<TOKENS, Stage::X_PIECES, X_ALIGNMENT, Stage::x_place> x;
    ScaleFeed<SCALE_BYTES, SCALE_PITCH, SCALE_ALIGNMENT, SKEWED> scales;
    ScaleFeed<4, OFFSET_PITCH, OFFSET_ALIGNMENT, false> offsets;
    int start;

    Feed(const Product& product, const Tile& tile, int start)
        : codes(product.codes(tile.expert, tile.first_row), product.line_bytes, tile.rows,
                product.line_bytes, start / 8 * BITS),
          x(product.operands.array<u8>(X) + 2 * tile.first_token * product.token_stride,
            2 * product.token_stride, tile.tokens, 2 * product.length, 2 * start),
          scales(product, tile, STRAIGHT_SCALE), offsets(product, tile, STRAIGHT_OFFSET),
          start(start) {}

    void fill(Stage& stage, const Product& product) {
        codes.fill(stage.codes);
        x.fill(stage.x);
        scales.fill(stage.scales, product, start);
        offsets.fill(stage.offsets(), product, start);
        start += DEPTH;
    }

    // Each piece's four pairs go to four pieces of its step. One warp copied all of those.
    void pair_up(Stage& stage) const {
        using Own = decltype(x)::Own;
        constexpr int BATCH = 8;  // As many pieces as there are registers for.
        bool flips = Own::WIDE > 16 && threadIdx.x & 16;  // Or two steps would meet in the banks.
        u32 within = Own::piece() % (STEP / 8), lane = within / (RUN / 8);
        u32 piece = Own::piece() - within + Stage::paired_piece(within % (RUN / 8), flips);
        u32 place = Stage::x_place(Own::line(), piece) + 4 * lane;
        #pragma unroll
        for (int batch = 0; batch * BATCH < Own::TURNS; batch++) {
            Words<4> pieces[BATCH];
            Own::each_turn([&](int turn, int line) {
                u8* own = Stage::at(stage.x, x.place, Stage::x_place(line, 0));
                if (turn / BATCH == batch) pieces[turn % BATCH] = *(Words<4>*)own;
            });
            __syncwarp();
            Own::each_turn([&](int turn, int line) {
                #pragma unroll
                for (int i = 0; i < 4 && turn / BATCH == batch; i++) {
                    u32 further = Stage::x_place(line, Stage::paired_piece(0, i));
                    *(u32*)Stage::at(stage.x, place, further) =
                        pair_of_x(pieces[turn % BATCH].words, i, flips);
                }
            });
        }
    }
};
"""

"""Bringing a tile's codes, scales and x to shared memory, which the last FEEDERS threads do.

Lanes take RUN neighbouring codes of a row each, so four lanes take a step of 4 RUN. Weights stay
as they are stored, and it is x that is put in the order in which lanes decode them. Where blocks
run ACROSS_ROWS, a lane takes neighbouring rows from each of its lines, and x keeps its order.
"""

STAGE = r"""
constexpr int FEEDERS = 128, WORKERS = THREADS - FEEDERS, STEP = 4 * RUN;
constexpr int X_LINES = TOKENS * X_DIGITS;  // Of the tensor cores' products, digit after digit.
constexpr int LINES = ACROSS_ROWS ? DEPTH : ROWS, REACH = ACROSS_ROWS ? ROWS : DEPTH;  // Of codes.
constexpr int BLOCK = GROUP ? GROUP : REACH;
constexpr int X_SCALES = X_SPAN ? TOKENS * DEPTH / X_SPAN : 0;  // In a stage, to go on its sums.
constexpr int X_BYTES = X < 0 ? 1 : INPUT == FLOAT32 ? 4 : 2;
static_assert(ACROSS_ROWS ? RUN == 8 : RUN * BITS % 32 == 0, "a run fills whole words");
static_assert(RUN == 8 || RUN == 16 || RUN == 32, "a run is one, two or four eights");
static_assert(DEPTH >= 128 && (DEPTH & (DEPTH - 1)) == 0, "places are found by flipping bits");
static_assert(REACH * BITS % 128 == 0, "a stage takes whole pieces of a line");
static_assert(X_DIGITS == 1 || TOKENS == 1 || TOKENS % 8 == 0, "digits are shuffled alike");

// Shuffled places add so, if their lines have no bit in common, nor their pieces.
template <typename Address> inline Address shuffled_sum(Address lines, u32 own, u32 constant) {
    return lines + (own ^ constant % 128) + constant / 128 * 128;
}

// Where 16-byte pieces go, so that lanes read from different banks. Lines of codes are padded to
// CODE_PITCH pieces, or else shuffled.
struct CodePlaces {
    static constexpr int PIECES = REACH * BITS / 128, STRIDE = 16, PARTS = 1;
    static constexpr bool IS_SHUFFLED = BITS % 4 == 0 && !ACROSS_ROWS;

    static constexpr u32 of(u32 line, u32 piece) {
        constexpr int WORDS = RUN * BITS / 32;
        u32 flips = !IS_SHUFFLED ? 0 : PIECES < 8 ? line / 2 * WORDS % 4 : line * WORDS % 8;
        return 16 * (line * CODE_PITCH + (piece ^ flips));
    }

    template <typename Address> static Address at(Address lines, u32 own, u32 constant) {
        return IS_SHUFFLED ? shuffled_sum(lines, own, constant) : lines + own + constant;
    }
};

// A piece is eight values. Those of float32 come in two parts, to the places of two digits.
struct XPlaces {
    static constexpr int PIECES = DEPTH / 8, STRIDE = 8 * X_BYTES, PARTS = (STRIDE + 15) / 16;

    static constexpr u32 of(u32 column, u32 piece) {
        return 16 * ((piece / 8 * X_LINES + column) * 8 + (piece ^ column) % 8);
    }

    template <typename Address> static Address at(Address lines, u32 own, u32 constant) {
        return shuffled_sum(lines, own, constant);
    }

    // Within a step, the piece that holds pair i of the j-th eight of each lane's run.
    static constexpr u32 paired(u32 j, u32 i) { return i / 2 * (RUN / 4) + 2 * j + i % 2; }
};

// From line to line, for so many bytes of scales in each. It too keeps lanes to different banks.
constexpr int pitch_of(int bytes) { return bytes + (bytes && bytes % 64 == 0 ? 16 : 0); }

// A scale of a coded x, in two factors. With that of b between them, no sum leaves float32's range.
struct alignas(8) TokenScale {
    float early, late;

    static TokenScale of(float scale) {
        float early = fminf(fmaxf(float_of(bits_of(scale) & 0x7F800000), 0x1p-40f), 0x1p40f);
        return {early, scale * float_of(0x7F000000 - bits_of(early))};
    }
};

// DEPTH positions of a tile. Past the length, codes, x and scales are zeros.
struct alignas(BY_WARPGROUPS ? 1024 : 128) Stage {
    static constexpr int SCALE_PITCH = pitch_of(SCALE_REACH), OFFSET_PITCH = pitch_of(OFFSET_REACH);

    u8 x[X_LINES * XPlaces::PIECES * 16], codes[LINES * CODE_PITCH * 16];
    u8 scales[LINES * (SCALE_PITCH + OFFSET_PITCH) + X_SCALES * sizeof(TokenScale) + !GROUP];

    u8* offsets() { return scales + LINES * SCALE_PITCH; }

    // Those of X_SPAN positions of a coded x, one for each token.
    TokenScale* x_scales(u32 span) {
        return (TokenScale*)(offsets() + LINES * OFFSET_PITCH) + span * TOKENS;
    }

    // Scales are copied in whole words, so SKEWED ones start some bytes into the first.
    Block block(const Product& product, const Tile& tile, u32 start, int line, u32 group) {
        if (!GROUP) return {};
        i64 first_line = ACROSS_ROWS ? start : tile.first_row;
        u32 first_code = ACROSS_ROWS ? tile.first_row : start;
        u32 first = product.b().scale_index(tile.expert, first_line + line, first_code / BLOCK);
        const u8* own = scales + line * SCALE_PITCH + (SKEWED ? first * SCALE_BYTES % 4 : 0);
        return {scale_bits(own + group * SCALE_BYTES, 0),
                HAS_OFFSET ? *(float*)(offsets() + line * OFFSET_PITCH + group * 4) : 0};
    }
};
"""

COPY = r"""
constexpr int next_power_of_two(int count) {
    return count < 2 ? 1 : 2 * next_power_of_two((count + 1) / 2);
}

// How feeders share COUNT lines of PIECES pieces: each takes one piece of every APART-th line.
template <int COUNT, int PIECES> struct Share {
    static constexpr int WIDE = next_power_of_two(PIECES), APART = FEEDERS / WIDE;
    static constexpr int TURNS = (COUNT + APART - 1) / APART;

    static int line() { return (threadIdx.x - WORKERS) / WIDE; }
    static int piece() { return (threadIdx.x - WORKERS) % WIDE; }

    // `work` is given each turn, and how many lines that is beyond the first.
    template <typename Work> static void each_turn(Work work) {
        if (!PIECES || (WIDE > PIECES && piece() >= PIECES)) return;
        #pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            if ((turn + 1) * APART <= COUNT || turn * APART + line() < COUNT)
                work(turn, turn * APART);
    }
};

// Copies lines of codes or of x, which are `length` bytes long, from byte `start` on.
template <int COUNT, int ALIGNMENT, typename Places> struct LineFeed {
    static constexpr int STRIDE = Places::STRIDE, BYTES = STRIDE / Places::PARTS;
    using Own = Share<COUNT, Places::PIECES>;
    const u8* source;
    u32 pitch, place = Places::of(Own::line(), Own::piece());
    int bytes_left, lines_left;

    LineFeed(const u8* first, u32 pitch, int lines, int length, int start) : pitch(pitch) {
        start += STRIDE * Own::piece();
        source = first + (u64)Own::line() * pitch + start;
        bytes_left = length - start, lines_left = lines - Own::line();
    }

    void fill(u8* lines) const {
        #pragma unroll
        for (int part = 0; part < Places::PARTS; part++) {
            int valid = bytes_left - 16 * part, limit = valid > 0 ? lines_left : 0;
            const u8* from = source + 16 * part;
            Own::each_turn([&](int, int line) {
                u32 further = Places::of(part * COUNT + line, 0);
                if (ALIGNMENT == 16)
                    copy_later(Places::at(shared_address(lines), place, further), from,
                               line < limit);
                else
                    copy_part<BYTES, ALIGNMENT>(Places::at(lines, place, further), from,
                                                line < limit ? valid : 0);
                from += (u64)pitch * Own::APART;
            });
        }
    }

    void move_along() { source += STRIDE * Places::PIECES, bytes_left -= STRIDE * Places::PIECES; }
    void move_down() { source += (u64)pitch * COUNT, lines_left -= COUNT; }
};

// Copies BYTES of each line's scales, in either layout, or of its offsets. Each is SIZE bytes.
template <int SIZE, int BYTES, int ALIGNMENT, bool IS_SKEWED> struct ScaleFeed {
    static constexpr int PIECE = ALIGNMENT < 4 ? 4 : ALIGNMENT;
    using Own = Share<LINES, BYTES / PIECE>;
    const u8* lines[Own::TURNS];
    int count;

    ScaleFeed(const Product& product, int slot, int expert, i64 first, int count) : count(count) {
        Own::each_turn([&](int turn, int line) {
            i64 own = first + min(line + Own::line(), count - 1);
            i64 index = product.b().scale_index(expert, own, 0);
            lines[turn] = product.operands.array<u8>(slot) + SIZE * index;
        });
    }

    const u8* source(const Product& product, int turn, int byte) const {
        if (ORDER == ROW_MAJOR) return lines[turn] + byte;
        return lines[turn] + SIZE * product.b().scale_index(0, 0, (u32)byte / SIZE);
    }

    static u8* target(u8* scales, int line) {
        return scales + (line + Own::line()) * pitch_of(BYTES) + Own::piece() * PIECE;
    }

    void fetch(const Product& product, u32 start) const {
        Own::each_turn([&](int turn, int) {
            fetch_to_cache(source(product, turn, start / BLOCK * SIZE));
        });
    }

    // From the block of code `start` in each line on.
    void fill(u8* scales, const Product& product, u32 start) const {
        int first = start / BLOCK * SIZE + Own::piece() * PIECE;
        const u8* end = product.operands.array<u8>(SCALE_SLOT) +
                        SIZE * product.b().scale_index(product.experts, 0, 0);
        Own::each_turn([&](int turn, int line) {
            int byte = first - (IS_SKEWED ? ((u32)(u64)lines[turn] + first) % 4 : 0);
            int valid = (int)product.b_extent.groups * SIZE - byte;
            if (ACROSS_ROWS && line + Own::line() >= count) valid = 0;
            const u8* from = source(product, turn, byte);
            // A word is read whole, however little of it is valid, and the last may stick out.
            u8* to = target(scales, line);
            if (IS_SKEWED && from + PIECE > end) copy_part<PIECE, 1>(to, from, valid);
            else copy_part<PIECE, ALIGNMENT>(to, from, valid);
        });
    }

    // Whether any byte that this thread copied is 128 or more.
    static bool has_top_bit(u8* scales) {
        u32 seen = 0;
        Own::each_turn([&](int, int line) {
            Words<PIECE / 4> own = *(Words<PIECE / 4>*)target(scales, line);
            for (u32 word : own.words) seen |= word;
        });
        return seen & 0x80808080;
    }
};

// The lines of codes in the stage at position `start`, and the first code that it takes of each.
struct Window {
    i64 first_line;
    int lines, first_code;

    Window(const Product& product, const Tile& tile, int start)
        : first_line(ACROSS_ROWS ? start : tile.first_row),
          lines(ACROSS_ROWS ? product.length - start : tile.rows),
          first_code(ACROSS_ROWS ? tile.first_row : start) {}
};

struct BlockFeed {
    ScaleFeed<SCALE_BYTES, SCALE_REACH, SCALE_ALIGNMENT, SKEWED> scales;
    ScaleFeed<4, OFFSET_REACH, OFFSET_ALIGNMENT, false> offsets;

    BlockFeed(const Product& product, int expert, Window window)
        : scales(product, SCALE_SLOT, expert, window.first_line, window.lines),
          offsets(product, OFFSET_SLOT, expert, window.first_line, window.lines) {}
};

using XFeed = LineFeed<TOKENS, X_ALIGNMENT, XPlaces>;
"""

FEED = r"""
// Fills stages in order, from position `start` on.
struct Feed {
    LineFeed<LINES, CODE_ALIGNMENT, CodePlaces> codes;
    XFeed x;
    BlockFeed blocks;
    CodedX coded;
    int start;

    Feed(const Product& product, const Tile& tile, int start, Window window)
        : codes(product.b().codes(tile.expert, window.first_line), product.b_extent.line_bytes,
                window.lines, product.b_extent.line_bytes, window.first_code / 8 * BITS),
          x(product.operands.array<u8>(X < 0 ? second::DATA_SLOT : X) +
                X_BYTES * tile.first_token * product.token_stride,
            X_BYTES * product.token_stride, tile.tokens, X_BYTES * product.length, X_BYTES * start),
          blocks(product, tile.expert, window), start(start) {}

    void fill(Stage& stage, const Product& product, const Tile& tile) {
        Window window(product, tile, start);
        if (ACROSS_ROWS) blocks = {product, tile.expert, window};
        codes.fill(stage.codes);
        x.fill(stage.x);
        coded.copy_scales(stage, product, start);
        blocks.scales.fill(stage.scales, product, window.first_code);
        blocks.offsets.fill(stage.offsets(), product, window.first_code);
        ACROSS_ROWS ? codes.move_down() : codes.move_along();
        x.move_along();
        start += DEPTH;
    }

    // The four pairs of each digit of eight values of x.
    static void pairs_of(const Words<4> (&parts)[XPlaces::PARTS], bool flips,
                         Words<4> (&digits)[X_DIGITS]) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (X_DIGITS == 1) {
                digits[0].words[i] = pair_of_x(parts[0].words, i, flips);
            } else {
                float two[2];
                for (int half = 0; half < 2; half++)
                    two[half] =
                        read_value<INPUT>(parts, ACROSS_ROWS ? 2 * i + half : member(i, half));
                for (int digit = 0; digit < X_DIGITS; digit++)
                    digits[digit].words[i] = take_digits(two[0], two[1], !digit);
            }
        }
    }

    // Each piece's four pairs go to four pieces of its step. One warp copied all of those.
    void pair_up(Stage& stage) const {
        using Own = XFeed::Own;
        if (ACROSS_ROWS && X_DIGITS == 1) return;
        constexpr int BATCH = X_DIGITS > 1 ? 4 : 8;  // As many pieces as there are registers for.
        // Or two steps would meet in the banks.
        bool flips = X_DIGITS == 1 && Own::WIDE > 16 && threadIdx.x & 16;
        u32 within = Own::piece() % (STEP / 8), lane = within / (RUN / 8);
        u32 piece = Own::piece() - within + XPlaces::paired(within % (RUN / 8), flips);
        u32 place = XPlaces::of(Own::line(), piece) + 4 * lane;
        auto own_piece = [&](int column) -> Words<4>& {
            return *(Words<4>*)XPlaces::at(stage.x, x.place, XPlaces::of(column, 0));
        };
        #pragma unroll
        for (int batch = 0; batch * BATCH < Own::TURNS; batch++) {
            Words<4> pieces[BATCH][XPlaces::PARTS];
            Own::each_turn([&](int turn, int line) {
                for (int part = 0; part < XPlaces::PARTS && turn / BATCH == batch; part++)
                    pieces[turn % BATCH][part] = own_piece(part * TOKENS + line);
            });
            __syncwarp();
            Own::each_turn([&](int turn, int line) {
                if (turn / BATCH != batch) return;
                if (CASTS_X && line + Own::line() >= coded.tokens) return;  // It is all zeros.
                Words<4> digits[X_DIGITS];
                if constexpr (X_IS_CODED)
                    digits[0] = coded.pairs_of(pieces[turn % BATCH][0], flips, stage, turn);
                else pairs_of(pieces[turn % BATCH], flips, digits);
                #pragma unroll
                for (int digit = 0; digit < X_DIGITS; digit++) {
                    int column = digit * TOKENS + line;
                    if (ACROSS_ROWS) own_piece(column) = digits[digit];
                    #pragma unroll
                    for (int i = 0; i < 4 * !ACROSS_ROWS; i++) {
                        u32 further = XPlaces::of(column, XPlaces::paired(0, i));
                        *(u32*)XPlaces::at(stage.x, place, further) = digits[digit].words[i];
                    }
                }
            });
        }
    }
};
"""

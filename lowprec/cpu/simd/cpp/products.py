"""Products. An item is some tokens by some columns, which one thread sums over the whole length."""

MULTIPLY = r"""
struct Multiplier {
    static constexpr i64 STAGGER = 16;  // Values between tokens, which keep their cache sets apart.
    // Bytes that are fetched before their turn. With AVX2, each of four streams has so many.
    static constexpr i64 CODES_AHEAD = LANES == 16 ? 8192 : 2048;

    const Multiplying& plan;
    const Operands& operands;
    Arena arena;

    // The most values that each buffer holds.
    i64 most_tokens = round_up(plan.tokens_each, WIDE);
    i64 sums_pitch = round_up(plan.columns_each, WIDE);
    i64 of_a = max(plan.chunk * (plan.is_across ? plan.tokens_each : 8), plan.dotted_values);
    i64 of_panel = plan.chunk * (plan.is_across ? plan.columns_each : max<i64>(plan.panel_rows, 8));
    i64 of_dotted = round_up(plan.most_dotted, LANES) * (plan.dotted_values / 4 + STAGGER);

    Reader a = {plan.a, Fields::second(operands), of_a * plan.is_of_results, arena};
    Reader b = {plan.b, Fields::first(operands), max(of_panel, plan.streamed_weights), arena};
    float* loaded = arena.buffer<float>(of_a);
    float* arranged = arena.buffer<float>(max(plan.chunk * most_tokens, of_dotted));
    float* panel = arena.buffer<float>(max(of_panel, plan.dotted_values));
    float* sums = arena.buffer<float>(most_tokens * sums_pitch);
    float* redone = arena.buffer<float>(round_up(plan.most_dotted, WIDE) * sums_pitch);
    float* lines = arena.buffer<float>(9 * sums_pitch);  // Eight of sums, and the bias.
    Share share = {};
    i64 column = 0, columns = 0;

    // Calls `body` with each chunk's first term, its count of them, and that in whole turns.
    template <typename F> void for_chunks(i64 size, F body) {
        if (share.start == share.stop) return;
        for (i64 first = share.start / size * size; first < share.stop; first += size) {
            i64 width = min(size, plan.length - first);
            body(first, width, round_up(width, max<i64>(8 * LANES, max(a.span, b.span))));
        }
    }

    // As dequantizing does.
    APART static void clamp(const Reader& reader, float* values, i64 count) {
        if (!reader.may_overflow(count)) return;
        for (i64 i = 0; i < count; i++) values[i] = saturate(values[i], FLOAT32_MAX);
    }

    void load_tokens(i64 token, i64 count, i64 first, i64 width, i64 pitch) {
        Piece piece = {share.a_row + token, count, first, width};
        if (plan.is_of_results) a.restore(piece, loaded, pitch), clamp(a, loaded, count * pitch);
        else load(plan.x, operands.x, piece, loaded, pitch);
    }

    Band band_of(i64 length) const {
        Band band = {};
        band.length = length, band.steps = b.steps, band.offsets = b.offsets, band.panel = panel;
        return band;
    }

    // For `dot`.
    void arrange_token(i64 token, i64 first, i64 width, const Band& band) {
        i64 pitch = band.length;
        if (plan.is_in_integers) {
            Piece piece = {share.a_row + token, 1, first, width};
            a.read_codes(piece, pitch), a.read_steps(piece, pitch);
            for (i64 i = 0; i < pitch / a.span; i++) a.steps[i] *= 1.0f / plan.a_denominator;
            return plan.arrange(a.codes, a.steps, band, token);
        }
        load_tokens(token, 1, first, width, pitch);
        __builtin_memset(loaded + width, 0, 4 * (pitch - width));
        plan.arrange(loaded, nullptr, band, token);
    }

    // A row that is short of its pitch meets zeros, so it may run on into the next unless that
    // could hold a NaN, or there is none.
    void find_codes(Piece piece, Band& band) {
        const Layout& layout = plan.b;
        i64 pitch = band.length, bytes = pitch / 8 * layout.bits;
        band.rows = piece.height;
        band.codes = b.data_of(piece), band.row_bytes = layout.row_bytes;
        band.ahead = ceil_div(CODES_AHEAD, bytes) * layout.row_bytes;
        i64 end = band.codes - b.fields.data + (piece.height - 1) * layout.row_bytes + bytes;
        bool is_readable = piece.width == pitch || (plan.are_codes_finite && end <= plan.b_bytes);
        if (layout.bits % 4 == 0 && is_readable) return;
        if (layout.bits != 4) b.read_codes(piece, pitch);
        for (i64 row = 0; layout.bits == 4 && row < piece.height; row++)
            __builtin_memcpy(b.codes + row * pitch, band.codes + row * layout.row_bytes,
                             ceil_div(piece.width, 2));
        band.codes = b.codes, band.row_bytes = pitch, band.ahead = 0;
    }

    APART void by_dots() {
        i64 size = plan.dotted_values / min<i64>(share.tokens, 4) / 128 * 128;
        i64 most_weights = share.tokens > 1 ? plan.dotted_weights : plan.streamed_weights;
        for_chunks(size, [&](i64 first, i64 width, i64 pitch) {
            Band band = band_of(pitch);
            band.sums_pitch = sums_pitch;
            band.tokens = (u8*)arranged, band.token_count = share.tokens;
            band.token_bytes = 4 * (pitch + STAGGER);
            for (i64 token = 0; token < share.tokens; token++)
                arrange_token(token, first, width, band);
            i64 most_rows = most_weights / pitch;
            if (most_rows > LANES) most_rows -= most_rows % LANES;
            for (i64 row = 0; row < columns; row += band.rows) {
                band.rows = min(most_rows, columns - row), band.sums = sums + row;
                // The last rows may have to be copied, so they go apart.
                if (width < pitch && row + band.rows == columns && band.rows > 4 * LANES)
                    band.rows -= LANES;
                Piece piece = {share.matrix * plan.b_rows + column + row, band.rows, first, width};
                find_codes(piece, band);
                b.read_steps(piece, pitch), band.later_scales = b.scales_after(piece);
                plan.dot(band);
            }
        });
    }

    // Rows of b as floats, in the order of `arrange` if the format's own function fills it.
    APART void fill_panel(Piece piece, i64 pitch) {
        if (plan.fill_panel) {
            Band band = band_of(pitch);
            find_codes(piece, band), b.read_steps(piece, pitch);
            band.ahead = piece.height * band.row_bytes;
            plan.fill_panel(band);
        } else {
            b.restore(piece, panel, pitch);
        }
        clamp(b, panel, piece.height * pitch);
    }

    // Eight tokens from this one, into their lanes of `arranged`.
    void turn_tokens(i64 token, i64 first, i64 width, i64 pitch) {
        i64 count = max<i64>(min<i64>(share.tokens - token, 8), 0);
        if (count) load_tokens(token, count, first, width, pitch);
        Band band = band_of(pitch);
        band.tokens = (u8*)panel, band.token_bytes = 4 * pitch;
        for (i64 row = 0; row < 8; row++) {
            i64 filled = row < count ? width : 0;
            __builtin_memset(loaded + row * pitch + filled, 0, 4 * (pitch - filled));
            if (plan.fill_panel) plan.arrange(loaded + row * pitch, nullptr, band, row);
        }
        float* strip = arranged + token / WIDE * WIDE * pitch + token % WIDE;
        for (i64 i = 0; i < pitch; i += 8)
            transpose((plan.fill_panel ? panel : loaded) + i, pitch, strip + i * WIDE, WIDE, 8);
    }

    // For blocks along the length. Tokens lie in the lanes, so the sums are transposed.
    APART void by_rows(float* turned, i64 turned_pitch) {
        __builtin_memset(turned, 0, 4 * round_up(columns, 8) * turned_pitch);
        for_chunks(plan.chunk, [&](i64 first, i64 width, i64 pitch) {
            for (i64 token = 0; token < round_up(share.tokens, LANES); token += 8)
                turn_tokens(token, first, width, pitch);
            i64 skipped = max<i64>(share.start - first, 0), terms = round_up(width, 8 * LANES);
            if (!plan.fill_panel) terms = min(share.stop - first, width) - skipped;
            for (i64 row = 0; row < columns; row += plan.panel_rows) {
                i64 rows = min(plan.panel_rows, columns - row);
                fill_panel({share.matrix * plan.b_rows + column + row, rows, first, width}, pitch);
                for (i64 token = 0; token < share.tokens; token += WIDE) {
                    const float* strip = arranged + token * pitch + skipped * WIDE;
                    float* own = turned + row * turned_pitch + token;
                    Tile tile = {panel + skipped, pitch, strip, WIDE, terms, own, turned_pitch};
                    multiply_tiles(tile, rows, share.tokens - token);
                }
            }
        });
    }

    // Dots scale a sum last, so they can overflow where the product of the values does not.
    APART void redo_overflows() {
        i64 turned_pitch = round_up(share.tokens, 2 * LANES), count = share.tokens * sums_pitch;
        if (largest_bits(sums, count) <= bits_of(FLOAT32_MAX)) return;
        by_rows(redone, turned_pitch);
        for (i64 token = 0; token < share.tokens; token++) {
            float* own = sums + token * sums_pitch;
            for (i64 i = 0; i < columns; i++)
                if (!is_finite(own[i])) own[i] = redone[i * turned_pitch + token];
        }
    }

    // So many terms of the tokens, by the panel.
    void multiply_panel(const float* tokens, i64 pitch, i64 terms, i64 panel_pitch) {
        for (i64 lane = 0; lane < panel_pitch; lane += share.tokens == 1 ? 8 * LANES : WIDE) {
            Tile tile = {tokens, pitch, panel + lane, panel_pitch, terms, sums + lane, sums_pitch};
            if (share.tokens > ROWS) {  // Side by side, its lines stay in the cache.
                for (i64 i = 0; i < terms; i++)
                    __builtin_memcpy(arranged + i * WIDE, tile.wide + i * panel_pitch, 4 * WIDE);
                tile.wide = arranged, tile.wide_pitch = WIDE;
            }
            if (share.tokens == 1) multiply_tile<1, 8>(tile);
            else multiply_tiles(tile, share.tokens, WIDE);
        }
    }

    // The columns of the sums, back from the order of `arrange`.
    void restore_order() {
        alignas(64) float places[128], arranged_places[128], own[128];
        for (int i = 0; i < 128; i++) places[i] = i;
        Band band = band_of(128);
        band.tokens = (u8*)arranged_places;
        plan.arrange(places, nullptr, band, 0);
        for (float* part = sums; part < sums + share.tokens * sums_pitch; part += 128) {
            __builtin_memcpy(own, part, sizeof own);
            for (int i = 0; i < 128; i++) part[(int)arranged_places[i]] = own[i];
        }
    }

    // For blocks across the length. Columns lie in the lanes.
    APART void by_columns() {
        i64 panel_pitch = round_up(columns, 128);
        i64 each = share.tokens > ROWS ? plan.chunk : plan.panel_rows;
        for_chunks(plan.chunk, [&](i64 first, i64 width, i64 pitch) {
            load_tokens(0, share.tokens, first, width, pitch);
            i64 stop = min(share.stop, first + width);
            for (i64 start = max(share.start, first); start < stop; start += each) {
                i64 terms = min(each, stop - start);
                fill_panel({share.matrix * plan.b_rows + start, terms, column, columns},
                           panel_pitch);
                multiply_panel(loaded + start - first, pitch, terms, panel_pitch);
            }
        });
        if (plan.fill_panel) restore_order();
    }

    void write_products(i64 turned_pitch) {
        float* bias = operands.bias && share.bias_row >= 0 ? lines + 8 * sums_pitch : nullptr;
        if (bias)
            load(plan.bias, operands.bias, {share.bias_row, 1, column, columns}, bias, sums_pitch);
        for (i64 token = 0; token < share.tokens; token += 8) {
            i64 count = min<i64>(share.tokens - token, 8);
            float* own = turned_pitch ? lines : sums + token * sums_pitch;
            for (i64 i = 0; turned_pitch && i < columns; i += 8)
                transpose(sums + i * turned_pitch + token, turned_pitch, own + i, sums_pitch, 8);
            for (i64 row = 0; bias && row < count; row++) {
                SIMD for (i64 i = 0; i < columns; i++) own[row * sums_pitch + i] += bias[i];
            }
            Piece piece = {share.product_row + token, count, column, columns};
            store(plan.product, operands.product, piece, own, sums_pitch, false);
        }
    }

    void run(i64 item) {
        i64 across = ceil_div(plan.columns, plan.columns_each);
        share = share_of(plan, operands.offsets, item / across);
        if (!share.tokens) return;
        column = item % across * plan.columns_each;
        columns = min(plan.columns_each, plan.columns - column);
        bool is_dotted = share.tokens <= plan.most_dotted;
        if (!is_dotted && !plan.is_across) {
            i64 turned_pitch = round_up(share.tokens, 2 * LANES);
            return by_rows(sums, turned_pitch), write_products(turned_pitch);
        }
        __builtin_memset(sums, 0, 4 * share.tokens * sums_pitch);
        if (is_dotted) by_dots(), redo_overflows();
        else by_columns();
        write_products(0);
    }
};
KERNEL(multiply, Multiplier, Multiplying, run)
"""

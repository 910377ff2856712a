"""Quantizing, a piece at a time: load, measure, choose scales, encode and pack."""

QUANTIZE = r"""
// A piece is made of whole blocks. One that is too long to hold is loaded in parts, for each pass.
struct Quantizer {
    const Quantizing& plan;
    const Operands& operands;
    Arena arena;
    const Layout& layout = plan.layout;
    Fields fields = Fields::first(operands);
    i64 most_values = plan.cut.height * plan.part;
    Spans& spans = *arena.take<Spans>(1);
    float* values = arena.buffer<float>(most_values + 8 * plan.part * plan.restores);
    u8* codes = arena.buffer<u8>(most_values);
    int* keys = arena.buffer<int>(8 * min<i64>(most_values / 8, MOST_SPANS));
    float* noise = arena.buffer<float>(most_values * plan.is_stochastic);
    Search search = {plan, operands, arena};
    const float* source = values;  // Of the part at hand, whose rows are `pitch` apart.
    i64 pitch = 0, across = 0;  // Values and spans in a row.
    Fetcher later = {};  // What is left to fetch for later parts.

    // In eighths, how much is fetched at once before each of the two stretches that have no loop
    // over values and would leave memory idle, and how much while measuring. Encoding has the rest.
    static constexpr int GAP_SHARE = LANES == 8, MEASURING_SHARE = 4 - 2 * GAP_SHARE;

    void fetch_for_gap() {
        i64 count = spans.count * spans.length;
        Fetcher share = later.take(GAP_SHARE, count);
        for (i64 i = 0; GAP_SHARE && i < count; i += 256) share.fetch<256, 128>(i);
    }

    Tensor tensor_of(i64 index) const {
        Tensor tensor = {operands.given_scale ? Tensor::GIVEN : Tensor::BY_RULE};
        if (operands.measured) tensor.amax = tensor.measured = ((float*)operands.measured)[index];
        if (operands.amax) tensor.amax = fabsf(scalar(operands.amax, plan.amax_dtype, index));
        if (plan.has_amax_bits) tensor.amax = float_of((u64)operands.amax_bits);
        if (layout.is_per_tensor && operands.given_scale)
            spans.stored[0] = read<u32>(operands.given_scale + 4 * index);
        if (operands.multiplier) {
            tensor.multiplier = read<float>(operands.multiplier);
            tensor.headroom = float_of((u64)operands.headroom_bits);
            bool is_first = tensor.multiplier == 0 && plan.has_headroom;
            tensor.source = is_first ? Tensor::FIRST_DELAYED : Tensor::DELAYED;
        }
        return tensor;
    }

    // What no piece covers: tensor-wide scales, and padding.
    void prefill(i64) {
        if (plan.padded_bytes) __builtin_memset(fields.scale, 0, plan.padded_bytes);
        for (i64 index = 0; index < plan.tensors; index++) {
            spans.count = layout.is_per_tensor;
            float global_scale = plan.choose(spans, tensor_of(index));
            if (layout.is_per_tensor) write(fields.scale + 4 * index, spans.stored[0]);
            else write(fields.global_scale + 4 * index, global_scale);
        }
    }

    APART void load_part(const Piece& part) {
        spans.length = min(layout.group, max<i64>(round_up(part.width, 8), 8));
        across = max<i64>(ceil_div(part.width, spans.length), 1);
        pitch = across * spans.length, spans.count = part.height * across;
        later = fetcher_after(plan.x, operands.x, part);
        source = float_rows(plan.x, operands.x, part, pitch);
        if (source && !layout.hadamard && !plan.shows_infinity) return;
        load_rotated(plan.x, operands.x, part, layout.hadamard, values, pitch);
        repeat_edge(values, pitch, part);
        source = values;
    }

    template <Statistic WHICH> APART void measure(float* tops, bool is_first) {
        i64 count = spans.count;
        Fetcher share = later.take(WHICH == DEPTH ? 0 : MEASURING_SHARE, count * spans.length);
        measure_spans<WHICH>(source, count, spans.length, keys, share);
        if (WHICH != HIGHEST) fetch_for_gap();
        if (plan.is_square) {
            for (i64 i = count - 1; i >= across; i--)
                keys[i - across] = max(keys[i - across], keys[i]);
            for (i64 i = across; i < count; i++) keys[i] = keys[i - across];
        }
        int* bits = (int*)tops;
        SIMD for (i64 i = 0; i < count; i++)
            bits[i] = key_of(is_first ? keys[i] : max(keys[i], key_of(bits[i])));
    }

    template <bool WRITES>
    void move_spans(const Grid& grid, u8* scale, u8* offset, const Piece& piece) {
        i64 count = min(across, grid.padded_columns);
        move_scales<WRITES>(layout, grid, scale, layout.scale_bytes, piece, count, spans.stored);
        if (layout.has_offset)
            move_scales<WRITES>(layout, grid, offset, 4, piece, count, (u32*)spans.offset);
    }

    APART void write_part(const Piece& part) {
        i64 count = part.height * pitch;
        if (plan.shows_infinity) {
            SIMD for (i64 i = 0; i < count; i++) values[i] += values[i] * 0;
        }
        if (plan.is_stochastic) fill_noise(plan, operands, part, (u32*)codes, noise, pitch);
        u8* data = fields.data + part.row * layout.row_bytes + part.column / 8 * layout.bits;
        i64 stored_bytes = plan.restores ? 0 : part.width / 8 * layout.bits;
        for (i64 byte = 0; byte < stored_bytes; byte += 64) __builtin_prefetch(data + byte, 1);
        u32 is_any_broken = 0;
        for (i64 i = 0; i < spans.count; i++) is_any_broken |= spans.is_broken[i];
        bool is_one_run = part.width == pitch && (part.height == 1 || layout.length == pitch);
        bool may_pack = is_one_run && !is_any_broken && !plan.restores;
        Fetcher share = later.take(layout.is_per_tensor ? 8 - GAP_SHARE : 4, count);
        bool is_packed = plan.encode(spans, source, noise, codes, may_pack ? data : nullptr, share);
        fetch_for_gap();
        if (is_packed) return;
        for (i64 i = 0; is_any_broken && i < spans.count; i++)
            if (spans.is_broken[i]) __builtin_memset(codes + i * spans.length, 0, spans.length);
        if (plan.restores) {
            restore_codes(layout, codes, part, pitch, spans.length, spans.step, spans.offset,
                          values, fetcher_after(plan.restored, operands.restored, part));
            store(plan.restored, operands.restored, part, values, pitch, true);
        } else {
            plan.pack(codes, pitch, data, layout.row_bytes, part.height, part.width);
        }
    }

    void quantize(const Piece& piece) {
        bool is_held = piece.width <= plan.part;
        if (is_held) load_part(piece);
        auto for_parts = [&](auto body) {
            for (i64 start = 0; start == 0 || start < piece.width; start += plan.part) {
                i64 width = min(plan.part, piece.width - start);
                Piece part = {piece.row, piece.height, piece.column + start, width};
                if (!is_held) load_part(part);
                body(part, start == 0);
            }
        };
        Tensor tensor = tensor_of(piece.row / layout.rows_per_tensor);
        if (!layout.is_per_tensor) {
            for_parts([&](Piece, bool is_first) {
                if (!layout.has_offset) return measure<MAGNITUDE>(spans.top[0], is_first);
                measure<HIGHEST>(spans.top[0], is_first), measure<DEPTH>(spans.top[1], is_first);
            });
            if (operands.given_scale)
                move_spans<false>(plan.given, operands.given_scale, operands.given_offset, piece);
        }
        if (plan.candidates) {
            for_parts([&](Piece part, bool is_first) {
                search.add(spans, tensor, part, source, pitch, is_first);
            });
            search.settle(spans, tensor);
        } else {
            plan.choose(spans, tensor);
        }
        if (!plan.restores && !layout.is_per_tensor)
            move_spans<true>(layout.grid, fields.scale, fields.offset, piece);
        for_parts([&](const Piece& part, bool) { write_part(part); });
    }

    void run(i64 item) {
        for_pieces(plan.cut, item, [&](const Piece& piece) { quantize(piece); });
    }
};
KERNEL(prefill, Quantizer, Quantizing, prefill)
KERNEL(quantize, Quantizer, Quantizing, run)
"""

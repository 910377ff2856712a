"""Which tokens, matrix and terms an item has, under broadcasting or `offsets`."""

SHARES = r"""
// Some tokens by one matrix of b, over the terms from `start` to `stop`.
struct Share {
    i64 a_row, tokens, product_row, matrix, start, stop;
    i64 bias_row;  // Negative for none.
};

// An end before an earlier one counts as that one.
inline i64 next_end(const Multiplying& plan, const u8* offsets, i64 expert, i64 start, i64 last) {
    return max<double>(min<double>(scalar(offsets, plan.offsets_dtype, expert), last), start);
}

// Rows past the last end are those of one more expert, with no terms.
inline Share share_of_rows(const Multiplying& plan, const u8* offsets, i64 number) {
    for (i64 expert = 0, start = 0, end; expert <= plan.experts; expert++, start = end) {
        bool is_real = expert < plan.experts;
        end = is_real ? next_end(plan, offsets, expert, start, plan.tokens) : plan.tokens;
        i64 first = start + number * plan.tokens_each, tokens = min(end - first, plan.tokens_each);
        if (first < end && !is_real) return {first, tokens, first, 0, 0, 0, -1};
        if (first < end)
            return {first, tokens, first, expert, 0, plan.length, expert * plan.is_bias_stacked};
        if (end > start) number -= ceil_div(end - start, plan.tokens_each);
    }
    return {};
}

inline Share share_of(const Multiplying& plan, const u8* offsets, i64 number) {
    if (plan.divides_rows) return share_of_rows(plan, offsets, number);
    i64 each = ceil_div(plan.tokens, plan.tokens_each), batch = number / each;
    i64 first = number % each * plan.tokens_each;
    i64 tokens = min(plan.tokens - first, plan.tokens_each), row = batch * plan.tokens + first;
    i64 a_row = plan.a_rows.offset_of(batch) + first, matrix = plan.b_matrices.offset_of(batch);
    Share share = {a_row, tokens, row, matrix, 0, plan.length};
    if (!plan.divides_length) return share;
    share.stop = 0;
    for (i64 expert = 0; expert <= batch; expert++) {
        share.start = share.stop;
        share.stop = next_end(plan, offsets, expert, share.start, plan.length);
    }
    return share;
}
"""

"""Vectors, and the few operations on them that each processor spells in its own way."""

VECTORS = r"""
#if defined(__AVX512VNNI__)
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 16, REGISTERS = 16;
#endif
constexpr int LANES = VECTOR_BYTES / 4;

template <typename T, int COUNT> struct VectorOf {
    typedef T Type __attribute__((vector_size(COUNT * sizeof(T))));
};
template <typename T, int COUNT = VECTOR_BYTES / sizeof(T)>
using Vector = typename VectorOf<T, COUNT>::Type;
using Floats8 = Vector<float, 8>;  // Every block is a multiple of 8 values.
using Ints8 = Vector<int, 8>;

template <int N> struct Constant {
    constexpr operator int() const { return N; }
};
template <int... I> struct Indices {};
template <int N, int... I> struct UpTo : UpTo<N - 1, N - 1, I...> {};
template <int... I> struct UpTo<0, I...> : Indices<I...> {};

// Calls `body` with each Constant below N.
template <typename F, int... I> inline void unrolled(F body, Indices<I...>) {
    (body(Constant<I>()), ...);
}
template <int N, typename F> inline void unrolled(F body) { unrolled(body, UpTo<N>()); }

// Calls `body` with the largest of a few Constants that divides a multiple of 8.
template <int WIDEST = LANES == 8 ? 64 : VECTOR_BYTES, typename F>
inline void by_widest(i64 length, F body) {
    if (length % WIDEST == 0) body(Constant<WIDEST>());
    else if (length % VECTOR_BYTES == 0) body(Constant<VECTOR_BYTES>());
    else if (length % 16 == 0) body(Constant<16>());
    else body(Constant<8>());
}

// Lane l takes lane `source(l)` of a and b, end to end.
template <typename V, typename F, int... I> inline V shuffled(V a, V b, F source, Indices<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, source(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){source(I)...});
#endif
}
template <typename V, typename F> inline V shuffled(V a, V b, F source) {
    return shuffled(a, b, source, UpTo<sizeof a / sizeof a[0]>());
}

// Each neighbouring pair becomes one value, in place.
template <typename T, typename F> inline void halve(T* values, i64 count, F merge) {
    using V = Vector<T>;
    for (i64 i = 0; i < count; i += 2 * LANES) {
        V a = *(V*)(values + i), b = *(V*)(values + i + LANES);
        V even = shuffled(a, b, [](int lane) { return 2 * lane; });
        *(V*)(values + i / 2) = merge(even, shuffled(a, b, [](int lane) { return 2 * lane + 1; }));
    }
}

// Each run of EACH becomes one value, in place. It may run on to a multiple of LANES runs.
template <int EACH, typename T, typename F> inline void fold(T* values, i64 runs, F merge) {
    if constexpr (EACH == 8 && LANES == 8) {  // Only the last step crosses a vector's slow middle.
        auto by = [&](auto a, auto b, auto first, auto second) {
            return merge(shuffled(a, b, first), shuffled(a, b, second));
        };
        auto pairs = [&](auto a, auto b) {
            return by(a, b, [](int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * 8; },
                      [](int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * 8 + 1; });
        };
        for (i64 run = 0; run < runs; run += 8) {
            const Vector<T>* own = (Vector<T>*)values + run;
            auto fours = [&](int i) {
                return pairs(pairs(own[i], own[i + 1]), pairs(own[i + 2], own[i + 3]));
            };
            write(values + run, by(fours(0), fours(4), [](int i) { return i / 4 * 8 + i % 4; },
                                   [](int i) { return i / 4 * 8 + i % 4 + 4; }));
        }
    } else {
        for (int each = EACH; each > 1; each /= 2) halve(values, runs * each, merge);
    }
}

// The compiler forgets its value, and so cannot fuse or rewrite the steps on either side.
template <typename V> inline V opaque(V vector) {
#if defined(__AVX2__)
    asm("" : "+v"(vector));
#elif defined(__aarch64__)
    asm("" : "+w"(vector));
#endif
    return vector;
}

// The compiler keeps these in the order written, and shares no load across one.
template <typename V> inline void keep_in_order(V& vector) {
#if defined(__AVX2__)
    asm volatile("" : "+v"(vector));
#endif
}

// Of an 8 × 8 block. `count` of its columns are written, each as a row.
inline void transpose(const float* from, i64 from_pitch, float* to, i64 to_pitch, i64 count) {
    Floats8 rows[8];
    unrolled<8>([&](auto i) { rows[i] = read<Floats8>(from + i * from_pitch); });
    unrolled<3 * 8>([&](auto step) {
        constexpr int D = 1 << step / 8, I = step % 8;
        if constexpr (!(I & D)) {
            Floats8 a = rows[I], b = rows[I + D];
            rows[I] = shuffled(a, b, [](int lane) { return lane & D ? 8 + lane - D : lane; });
            rows[I + D] = shuffled(a, b, [](int lane) { return lane & D ? 8 + lane : lane + D; });
        }
    });
    unrolled<8>([&](auto i) {
        if (i < count) write(to + i * to_pitch, rows[i]);
    });
}
"""

BYTES = r"""
using Bytes = Vector<u8>;
using Shorts = Vector<short>;
using Ints = Vector<int>;

// Each index is below 16, and takes from its own 16 bytes of the table.
#if defined(__AVX2__)
inline Bytes look_up(Bytes table, Bytes indices) {
    asm("vpshufb %2, %1, %0" : "=v"(table) : "v"(table), "v"(indices));
    return table;
}
#elif defined(__aarch64__)
inline Bytes look_up(Bytes table, Bytes indices) {
    asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(table) : "w"(table), "w"(indices));
    return table;
}
#else
APART __attribute__((const)) Bytes look_up(Bytes table, Bytes indices) {
    for (int i = 0; i < VECTOR_BYTES; i++) indices[i] = table[indices[i] & 15];
    return indices;
}
#endif

// Among 16 floats, by the low four bits of each index. Only the widest vectors hold as many.
inline Vector<float> look_up(Vector<float> table, Ints indices) {
#if defined(__AVX512VNNI__)
    asm("vpermps %1, %2, %0" : "=v"(table) : "v"(table), "v"(indices));
#endif
    return table;
}

// A byte for each lane of four vectors. x86 narrows within each 16 bytes, which mixes their order.
struct Narrowed {
    Bytes mixed;

    // Of lanes that are each below 256.
    static Narrowed of(const Ints* words) {
#if defined(__AVX2__)
        Bytes low, high;
        asm("vpackusdw %2, %1, %0" : "=v"(low) : "v"(words[0]), "v"(words[1]));
        asm("vpackusdw %2, %1, %0" : "=v"(high) : "v"(words[2]), "v"(words[3]));
        asm("vpackuswb %2, %1, %0" : "=v"(low) : "v"(low), "v"(high));
        return {low};
#else
        return {__builtin_convertvector(read<Vector<int, VECTOR_BYTES>>(words), Bytes)};
#endif
    }

    Bytes in_order() const {
#if defined(__AVX2__)
        auto source = [](int i) { return i % (LANES / 4) * 4 + i / (LANES / 4); };
        return (Bytes)shuffled((Ints)mixed, (Ints)mixed, source);
#else
        return mixed;
#endif
    }

    // The other two are only for AVX2, which is short of time at the pace of memory.

    // Each of these floats below 2^31 becomes the nearest signed byte.
    static Narrowed nearest(const Vector<float>* values) {
        Ints words[4];
        Bytes low, high;
#if defined(__AVX2__)
        for (int i = 0; i < 4; i++) asm("vcvtps2dq %1, %0" : "=v"(words[i]) : "v"(values[i]));
        asm("vpackssdw %2, %1, %0" : "=v"(low) : "v"(words[0]), "v"(words[1]));
        asm("vpackssdw %2, %1, %0" : "=v"(high) : "v"(words[2]), "v"(words[3]));
        asm("vpacksswb %2, %1, %0" : "=v"(low) : "v"(low), "v"(high));
#endif
        return {low};
    }

    // Its bytes and then the next's, in order and in four bits each.
    Bytes nibbles_with(Narrowed next) const {
        Shorts low, high, factors = Shorts{} + 0x1001;
#if defined(__AVX2__)
        asm("vpmaddubsw %2, %1, %0" : "=v"(low) : "v"(mixed), "v"(factors));
        asm("vpmaddubsw %2, %1, %0" : "=v"(high) : "v"(next.mixed), "v"(factors));
        asm("vpackuswb %2, %1, %0" : "=v"(low) : "v"(low), "v"(high));
#endif
        return (Bytes)shuffled(low, low, [](int i) { return i % 2 * LANES + i / 2; });
    }
};

// As many signed bytes as a vector has lanes of T.
template <typename T> inline Vector<T> widen_bytes(const u8* bytes) {
    const auto& narrow = *(const u8(*)[VECTOR_BYTES / sizeof(T)]) bytes;
    Vector<T> wide;
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4) asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(narrow));
    else asm("vpmovsxbw %1, %0" : "=v"(wide) : "m"(narrow));
#else
    wide = __builtin_convertvector(read<Vector<signed char, sizeof narrow>>(narrow), Vector<T>);
#endif
    return wide;
}

// As many float16s as there are lanes.
inline Vector<float> widen_halves(Vector<short, LANES> halves) {
    Vector<float> floats;
#if defined(__AVX2__)
    asm("vcvtph2ps %1, %0" : "=v"(floats) : "v"(halves));
#elif defined(__aarch64__)
    asm("fcvtl %0.4s, %1.4h" : "=w"(floats) : "w"(halves));
#else
    for (int i = 0; i < LANES; i++) floats[i] = widen<FLOAT16>(halves[i], 0);
#endif
    return floats;
}

// Each lane adds the products of its four bytes: small unsigned ones by signed ones. It may be held
// as two halves that wrap around, which holds MOST_ADDS of factors below 16 in magnitude.
struct ByteProducts {
    Ints state;

#if defined(__AVX512VNNI__)
    static constexpr int MOST_ADDS = 32;

    void add(Bytes small, Bytes other) {
        asm("vpdpbusd %2, %1, %0" : "+v"(state) : "v"(small), "v"(other));
    }
    void negate() { state = -state; }
    Ints total() const { return state; }
#elif defined(__ARM_FEATURE_DOTPROD)
    static constexpr int MOST_ADDS = 32;

    void add(Bytes small, Bytes other) {
        asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(state) : "w"(small), "w"(other));
    }
    void negate() { state = -state; }
    Ints total() const { return state; }
#else
    using Halves = Vector<u16>;
    static constexpr int MOST_ADDS = 8;

    void add(Bytes small, Bytes other) {
        Halves pairs;
#if defined(__AVX2__)
        asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(small), "v"(other));
#else
        Shorts odd = (Shorts)other >> 8, even = (Shorts)((Halves)other << 8) >> 8;
        pairs = ((Halves)small & 0xFF) * (Halves)even + ((Halves)small >> 8) * (Halves)odd;
#endif
        state = (Ints)((Halves)state + pairs);
    }
    void negate() { state = (Ints)(-(Halves)state); }
    Ints total() const {
        Ints sums = ((Ints)((Vector<u32>)state << 16) >> 16) + (state >> 16);
#if defined(__AVX2__)
        asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(state), "v"(Shorts{} + 1));
#endif
        return sums;
    }
#endif
};
"""

CONTROL = r"""
// While it lasts, this thread rounds to nearest, keeps subnormals and traps nothing.
struct StandardFloats {
#if defined(__x86_64__)
    u32 before = __builtin_ia32_stmxcsr();
    StandardFloats() { __builtin_ia32_ldmxcsr(0x1F80); }
    ~StandardFloats() { __builtin_ia32_ldmxcsr(before); }
#else
    u64 before;
    StandardFloats() { asm volatile("mrs %0, fpcr; msr fpcr, xzr" : "=r"(before)::"memory"); }
    ~StandardFloats() { asm volatile("msr fpcr, %0" ::"r"(before) : "memory"); }
#endif
};

inline void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}
"""

"""The C++ that XLA calls. It follows XLA's `c_api.h` and the names of the actions."""

HANDLER = r"""
using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
#define EXPORT extern "C" __attribute__((visibility("default")))

// Scripts

// Its data follows it, in whole words.
struct Action {
    u64 kind, buffer, at, number, bytes;

    const u8* data() const { return (const u8*)(this + 1); }
    const Action* next() const { return (const Action*)(data() + (bytes + 7) / 8 * 8); }
};
struct MapArguments {
    u64 sizes[2], pitch;
    u32 box[2], steps[2], interleave, swizzle, promotion, fill;
};
struct LaunchSizes {
    u32 blocks, threads, shared_bytes, attributes;
};
struct CUlaunchConfig {
    u32 grid[3], block[3], shared_bytes;
    void* stream;
    const void* attributes;
    u32 attribute_count;
};

EXPORT struct Driver {
    int (*current_device)(int*);
    int (*zero)(void*, u8, size_t, void* stream);
    int (*encode)(void*, u32, u32, void*, const u64*, const u64*, const u32*, const u32*, u32, u32,
                  u32, u32);
    int (*launch)(const CUlaunchConfig*, u64 function, void**, void**);
} driver = {};

// It returns what failed, or null.
EXPORT const char* perform(const Action* action, void* const* buffers, void* stream) {
    alignas(64) u8 parameters[MOST_PARAMETER_BYTES];
    for (; action->kind != END; action = action->next()) {
        u8* buffer = (u8*)buffers[action->buffer];
        if (action->kind == START) {
            __builtin_memcpy(parameters, action->data(), action->bytes);
        } else if (action->kind == ADDRESS) {
            *(u8**)(parameters + action->at) = buffer + action->number;
        } else if (action->kind == MAP) {
            constexpr u32 UINT8 = 0, RANK = 2;
            const auto& own = *(const MapArguments*)action->data();
            alignas(64) u8 map[128];
            if (driver.encode(map, UINT8, RANK, buffer, own.sizes, &own.pitch, own.box, own.steps,
                              own.interleave, own.swizzle, own.promotion, own.fill))
                return "lowprec: cuTensorMapEncodeTiled failed";
            __builtin_memcpy(parameters + action->at, map, sizeof map);
        } else if (action->kind == ZERO) {
            if (driver.zero(buffer, 0, action->number, stream))
                return "lowprec: cuMemsetD8Async failed";
        } else if (action->kind == LAUNCH) {
            const auto& own = *(const LaunchSizes*)action->data();
            CUlaunchConfig config = {{own.blocks, 1, 1}, {own.threads, 1, 1}, own.shared_bytes,
                                     stream, &own + 1, own.attributes};
            void* arguments[] = {parameters};
            if (driver.launch(&config, action->number, arguments, nullptr))
                return "lowprec: cuLaunchKernelEx failed";
        } else {
            auto run = (bool (*)(const void*, const void*, u64, void*))action->number;
            if (!run(action->data(), parameters, action->at, nullptr))
                return "there is no memory for lowprec's working space";
        }
    }
    return nullptr;
}

// The table of scripts. Entries are only ever added, so reading takes no lock.

struct Key {
    const char* text;
    u64 length;
    int64_t device;
    u64 misaligned;  // A bit for each buffer.

    bool operator==(const Key& other) const {
        return length == other.length && device == other.device && misaligned == other.misaligned
            && !__builtin_memcmp(text, other.text, length);
    }
};
struct Entry {
    Key key;
    const Action* script;
    u64 buffers;
    Entry* next;
};

Entry** bucket_of(const Key& key) {
    static Entry* buckets[1 << 12];
    u64 hash = 0, word;
    for (u64 at = key.length % 8; at < key.length; at += 8) {
        __builtin_memcpy(&word, key.text + at, 8);
        hash = (hash ^ word) * 0x9E3779B97F4A7C15;
    }
    return buckets + (hash >> 52);
}

const Entry* find(const Key& key) {
    const Entry* entry = __atomic_load_n(bucket_of(key), __ATOMIC_ACQUIRE);
    while (entry && !(entry->key == key)) entry = entry->next;
    return entry;
}

// Python keeps the entry for good.
EXPORT void add(Entry* entry) {
    Entry** first = bucket_of(entry->key);
    while (!__atomic_compare_exchange_n(first, &entry->next, entry, false, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED)) {}
}

// Python's function that adds a missing entry. It returns why it could not, or null.
EXPORT const char* (*volatile prepare)(const Key*) = nullptr;

// XLA's side

const char* execute(XLA_FFI_CallFrame* frame, int device, void* stream) {
    u64 inputs = frame->args.size, count = inputs + frame->rets.size;
    if (frame->attrs.size != 1 || frame->attrs.types[0] != XLA_FFI_AttrType_STRING || count > 64)
        return "this is no call of lowprec's";
    auto* text = (const XLA_FFI_ByteSpan*)frame->attrs.attrs[0];
    Key key = {text->ptr, text->len, device, 0};
    void* buffers[64];
    for (u64 i = 0; i < count; i++) {
        void* buffer = i < inputs ? frame->args.args[i] : frame->rets.rets[i - inputs];
        buffers[i] = ((XLA_FFI_Buffer*)buffer)->data;
        key.misaligned |= u64(device != HOST && (u64)buffers[i] % 16) << i;
    }
    const Entry* entry = find(key);
    if (!entry) {
        auto own = prepare;
        const char* failure = own ? own(&key) : "Python is exiting";
        if (!(entry = find(key))) return failure ? failure : "lowprec could not prepare a call";
    }
    if (entry->buffers != count) return "this is no call of lowprec's";
    return perform(entry->script, buffers, stream);
}

// XLA asks a handler for its version and traits by calling it.
bool describes_itself(XLA_FFI_CallFrame* frame, XLA_FFI_Handler_Traits traits) {
    auto* extension = frame->extension_start;
    if (!extension || extension->type != XLA_FFI_Extension_Metadata) return false;
    XLA_FFI_Metadata& own = *((XLA_FFI_Metadata_Extension*)extension)->metadata;
    own.api_version = {
        XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    own.traits = traits;
    own.state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return true;
}

XLA_FFI_Error* as_error(XLA_FFI_CallFrame* frame, const char* failure) {
    XLA_FFI_Error_Create_Args error = {
        XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, failure, XLA_FFI_Error_Code_INTERNAL};
    return failure ? frame->api->XLA_FFI_Error_Create(&error) : nullptr;
}

EXPORT XLA_FFI_Error* on_cpu(XLA_FFI_CallFrame* frame) {
    return describes_itself(frame, 0) ? nullptr : as_error(frame, execute(frame, HOST, nullptr));
}

EXPORT XLA_FFI_Error* on_cuda(XLA_FFI_CallFrame* frame) {
    if (describes_itself(frame, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE)) return nullptr;
    XLA_FFI_Stream_Get_Args found = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx};
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&found)) return error;
    int device;
    if (driver.current_device(&device)) return as_error(frame, "lowprec: cuCtxGetDevice failed");
    return as_error(frame, execute(frame, device, found.stream));
}
"""

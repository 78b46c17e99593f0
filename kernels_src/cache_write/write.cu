// Prepares the new tokens of a step in one launch: dequantisation, bias, norm, rotation, and the
// store of Q to its tensor and of K and V, quantised, to the cache.
//
// Block x takes token x. In one pass, each group of lanes has one head of the same section, and
// each lane chunks of eight channels. Blocks in y share the passes of a token that has many.
//
// A thread first starts to copy all its inputs to its own part of shared memory, so that they
// arrive while the first warp finds the token's place and angles. One barrier publishes those.
// A thread reads only the inputs that it copied, after its own wait. Where NeoX partners pass
// through shared memory, a head's lanes lie in one warp, with a warp barrier before the reads and
// after.
//
// A variant defines FORMAT, and HEAD_DIM as the largest that it serves. The widest also serves
// latent rows, where V has no heads and its input may be the start of K's.
#include "cache_write/token.cuh"
#include "common/kernel.cuh"
#include "common/kv/scales.cuh"

namespace {

using Format = format::FORMAT;

// On an H200, half as many threads with twice the passes take 10% longer.
constexpr int kThreads = 128;
constexpr int kChunks = (HEAD_DIM / 8 + kWarpLanes - 1) / kWarpLanes; // of a lane
constexpr bool kServesLatent = HEAD_DIM == LATENT_HEAD_DIM;

constexpr int kRegisters = kChunks == 1 ? 64 : kChunks == 2 ? 128 : 168;
constexpr int kBlocksPerSm = 65536 / kRegisters / kThreads;

using Slots = uint4[kThreads]; // one load of each thread

// For one channel: x becomes x * cosine + partner * sine.
struct alignas(8) Turn {
  float cosine;
  float sine;
};

struct SharedStorage {
  Slots inputs[WRITE_LOADS(kChunks)];
  Token token;
  alignas(16) Turn turns[4][kChunks * kWarpLanes][2]; // so that a warp's loads do not conflict
  signed char sides[kChunks * kWarpLanes * 8]; // where a channel's partner is: -1, 1, or 0 for none
  float channels[8][kChunks * kThreads];       // where lanes trade partners, without conflicts
};

static_assert(sizeof(SharedStorage) <= 49U << 10, "two blocks fit any SM");

using Head = float[kChunks][8];

DEVICE int lanes_per_head(const WriteParams &params) {
  return 1 << params.lane_shift;
}

DEVICE int first_channel(const WriteParams &params, int chunk) {
  return 8 * ((chunk << params.lane_shift) + (int(threadIdx.x) & (lanes_per_head(params) - 1)));
}

// What one thread does in one pass.
struct Pass {
  int kind; // WRITE_Q, WRITE_K or WRITE_V
  const SectionParams &section;
  int head;

  DEVICE bool has(int channel) const { return head < section.heads && channel < section.head_dim; }

  // In a table of [heads][head_dim].
  DEVICE u32 place(int channel) const { return u32(head * section.head_dim + channel); }
};

// Where a chunk of a head comes from.
struct Origin {
  const SectionParams &section;
  int channel;
};

DEVICE Origin origin_of(const WriteParams &params, const Pass &pass, int channel) {
  const int joined = kServesLatent && pass.kind == WRITE_K ? params.joined_channels : 0;
  return kServesLatent && channel < joined ? Origin{params.sections[WRITE_V], channel}
                                           : Origin{pass.section, channel - joined};
}

// Calls use(pass, slots) for each of the block's passes. `slots` is where its inputs wait.
template <class Use>
DEVICE void for_each_pass(const WriteParams &params, SharedStorage &shared, Use use) {
  int index = int(blockIdx.y) * params.passes_per_block;
  const int end = index + params.passes_per_block;
  Slots *slots = shared.inputs;
  // Unrolled, a section's parameters are operands, where they would be loads: half the
  // instructions.
#pragma unroll
  for (int kind = 0; kind < WRITE_SECTIONS; ++kind) {
    const SectionParams &section = params.sections[kind];
    Pass pass = {kind, section,
                 ((index - section.first_pass) * kThreads + int(threadIdx.x)) >> params.lane_shift};
#pragma unroll 1
    for (; index < min(end, section.end_pass); ++index) {
      use(pass, slots);
      pass.head += kThreads >> params.lane_shift;
      slots += kChunks << params.int32_input;
    }
  }
}

template <class Change>
DEVICE void change_by(float (&x)[8], const float *table, u32 place, Change change) {
  if (table == nullptr)
    return;
  float others[8];
  load_eight(others, table + place);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    x[i] = change(x[i], others[i]);
}

DEVICE float product(float a, float b) {
  return a * b;
}

DEVICE float sum(float a, float b) {
  return a + b;
}

DEVICE void start_inputs(const WriteParams &params, const Pass &pass, Slots *slots) {
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int channel = first_channel(params, chunk);
    const Origin origin = origin_of(params, pass, channel);
    const u64 source = u64(row_address(origin.section.input, int(blockIdx.x), pass.head)) +
                       (u64(u32(origin.channel)) * 2 << params.int32_input);
    ptx::cp_async(ptx::shared_address(&slots[chunk][threadIdx.x]), source, pass.has(channel));
    if (params.int32_input)
      ptx::cp_async(ptx::shared_address(&slots[kChunks + chunk][threadIdx.x]), source + 16,
                    pass.has(channel));
  }
}

// Channels that the head does not have are zero.
DEVICE void read_inputs(Head &x, const WriteParams &params, const Pass &pass, const Slots *slots) {
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const uint4 low = slots[chunk][threadIdx.x];
    if (params.int32_input) {
      const uint4 high = slots[kChunks + chunk][threadIdx.x];
      const u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        x[chunk][i] = float(int(words[i]));
    } else {
      format::unpack_chunk<Format>(x[chunk], low);
    }
    const int channel = first_channel(params, chunk);
    const Origin origin = origin_of(params, pass, channel);
    if (origin.section.is_affine && pass.has(channel)) {
      change_by(x[chunk], origin.section.input_scales, pass.place(origin.channel), product);
      change_by(x[chunk], origin.section.bias, pass.place(origin.channel), sum);
    }
  }
}

DEVICE void normalise(Head &x, const WriteParams &params, const Pass &pass) {
  const int channels =
      kServesLatent ? min(pass.section.head_dim, params.norm_channels) : pass.section.head_dim;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8 * kChunks; ++i)
    if (!kServesLatent || first_channel(params, i / 8) < channels)
      squares = fmaf(x[i / 8][i % 8], x[i / 8][i % 8], squares);
  const float mean =
      sum_over_lanes(squares, 1, lanes_per_head(params)) * ptx::reciprocal(float(channels));
  const float factor = ptx::reciprocal_root(mean + params.norm_epsilon);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk)
    if (const int channel = first_channel(params, chunk); channel < channels)
      change_by(x[chunk], pass.section.norm_weights, u32(channel),
                [&](float value, float weight) { return value * factor * weight; });
}

DEVICE void set_turn(SharedStorage &shared, u32 channel, Turn turn, int side) {
  shared.turns[channel / 2 % 4][channel / 8][channel % 2] = turn;
  shared.sides[channel] = static_cast<signed char>(side);
}

DEVICE void find_turns(const WriteParams &params, SharedStorage &shared, i64 position) {
  const RopeParams &rope = params.rope;
  const u32 pairs = u32(rope.channels) / 2, first = u32(rope.first_channel);
#pragma unroll 1
  for (u32 pair = threadIdx.x; pair < pairs; pair += kWarpLanes) {
    const float2 angle = find_angle(rope, position, int(pair));
    const u32 a = first + (rope.neox ? pair : 2 * pair), b = a + (rope.neox ? pairs : 1);
    set_turn(shared, a, {angle.x, -angle.y}, 1);
    set_turn(shared, b, {angle.x, angle.y}, -1);
  }
  const u32 others = u32(8 * kChunks << params.lane_shift) - 2 * pairs;
#pragma unroll 1
  for (u32 other = threadIdx.x; other < others && pairs != 0; other += kWarpLanes)
    set_turn(shared, other < first ? other : other + 2 * pairs, {1, 0}, 0);
}

// The turn of a lane's channels, which is the same in every head of the token.
class Rotation {
public:
  DEVICE Rotation(const WriteParams &params, SharedStorage &shared)
      : params_(params), shared_(shared),
        partner_lane_(first_thread() + int(neox_partner(first_channel(params, 0)) / 8)) {
#pragma unroll
    for (int i = 0; i < 8 * kChunks; ++i)
      turns_[i] = shared.turns[i / 2 % 4][u32(first_channel(params, i / 8)) / 8][i % 2];
  }

  // A channel's partner is usually its neighbour, or the same channel of another lane.
  DEVICE void apply(Head &x) const {
    if (!params_.rope.neox) {
      turn(x, [&](int i) { return x[i / 8][(i ^ 1) % 8]; });
    } else if (kChunks == 1 && params_.rope.channels % 16 == 0) {
      turn(x, [&](int i) { return from_lane(x[0][i], partner_lane_); });
    } else {
#pragma unroll
      for (int i = 0; i < 8 * kChunks; ++i)
        traded(u32(first_channel(params_, i / 8) + i % 8)) = x[i / 8][i % 8];
      ptx::sync_warp();
      turn(x, [&](int i) { return traded(neox_partner(first_channel(params_, i / 8) + i % 8)); });
      ptx::sync_warp();
    }
  }

private:
  template <class Partner>
  DEVICE void turn(Head &x, Partner partner) const {
    float partners[8 * kChunks];
#pragma unroll
    for (int i = 0; i < 8 * kChunks; ++i)
      partners[i] = partner(i);
#pragma unroll
    for (int i = 0; i < 8 * kChunks; ++i)
      x[i / 8][i % 8] = fmaf(partners[i], turns_[i].sine, x[i / 8][i % 8] * turns_[i].cosine);
  }

  // Of those that share the head.
  DEVICE int first_thread() const {
    return int(threadIdx.x) & -lanes_per_head(params_);
  }

  DEVICE u32 neox_partner(int channel) const {
    return u32(channel + shared_.sides[channel] * (params_.rope.channels / 2));
  }

  DEVICE float &traded(u32 channel) const {
    return shared_.channels[channel % 8][u32(first_thread()) * kChunks + channel / 8];
  }

  const WriteParams &params_;
  SharedStorage &shared_;
  int partner_lane_;
  Turn turns_[8 * kChunks];
};

// Under a scale of zero all codes read as zero, except the NaN that 0 / 0 would store.
DEVICE float inverse_or_zero(float scale) {
  return fabsf(scale) >= 0x1p-126f ? ptx::reciprocal(scale) : 0.0f;
}

// The factor from a head's values to its codes, short of any scales of the channels. Where each
// token has its own scale, it is made and stored here; that of a row of zeros is zero, and that
// of a row with NaN is NaN.
DEVICE float quantising_factor(const Head &x, const WriteParams &params, const Pass &pass,
                               const TokenPlace &place, bool stored) {
  const SectionParams &section = pass.section;
  if (section.fine.of_tokens == nullptr)
    return stored ? inverse_or_zero(head_scale(section.scales, pass.head)) : 0.0f;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8 * kChunks; ++i)
    largest = ptx::max_or_nan(largest, fabsf(x[i / 8][i % 8]));
  const float scale = max_or_nan_over_lanes(largest, lanes_per_head(params)) *
                      (section.dtype == CUBINET_INT8 ? 1.0f / 127 : 1.0f / 448);
  if (stored && first_channel(params, 0) == 0)
    *reinterpret_cast<float *>(u64(section.fine.of_tokens) +
                               place.offset(section.fine, pass.head)) = scale;
  return inverse_or_zero(scale);
}

DEVICE uint2 encode_bytes(float (&x)[8], const SectionParams &section, u32 place, float factor) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    x[i] *= factor;
  // A channel's scale may be zero too.
  change_by(x, section.fine.of_channels, place, [](float value, float scale) {
    return value == 0 ? value : value * ptx::reciprocal(scale);
  });
  const float4 low = {x[0], x[1], x[2], x[3]}, high = {x[4], x[5], x[6], x[7]};
  if (section.dtype == CUBINET_INT8)
    return {format::int8::encode(low), format::int8::encode(high)};
  return {format::e4m3::encode(low), format::e4m3::encode(high)};
}

// Both tables are asked for before either is used, so that they wait for memory together.
DEVICE u32 encode_nibbles(float (&x)[8], const FineScaleParams &fine, u32 place, float factor) {
  float scales[8], zeros[8] = {};
  if (fine.zero_points != nullptr)
    load_eight(zeros, fine.zero_points + place);
  if (fine.of_channels != nullptr) {
    load_eight(scales, fine.of_channels + place);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x[i] = fmaf(x[i], ptx::reciprocal(scales[i]), zeros[i]);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x[i] = fmaf(x[i], factor, zeros[i]);
  }
  return format::int4::encode(x);
}

DEVICE void store(Head &x, const WriteParams &params, const Pass &pass, const Token &token) {
  const SectionParams &section = pass.section;
  const TokenPlace place = pass.kind == WRITE_Q   ? TokenPlace{0, blockIdx.x}
                           : pass.kind == WRITE_K ? token.in_keys
                                                  : token.in_values;
  const bool stored =
      pass.head < section.heads && (pass.kind == WRITE_Q || place.page < params.layer.page_count);
  const u64 row = u64(section.target.data) + place.offset(section.target, pass.head);
  const bool quantised = pass.kind != WRITE_Q && section.dtype != Format::kDtype;
  const float factor = quantised ? quantising_factor(x, params, pass, place, stored) : 1.0f;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int channel = first_channel(params, chunk);
    if (!stored || !pass.has(channel))
      continue;
    if (!quantised)
      *reinterpret_cast<uint4 *>(row + u64(u32(channel)) * 2) =
          format::pack_chunk<Format>(x[chunk]);
    else if (section.dtype == CUBINET_INT4)
      *reinterpret_cast<u32 *>(row + u32(channel) / 2) =
          encode_nibbles(x[chunk], section.fine, pass.place(channel), factor);
    else
      *reinterpret_cast<uint2 *>(row + u32(channel)) =
          encode_bytes(x[chunk], section, pass.place(channel), factor);
  }
}

// Of a row that no request has. Blocks in y are as many as a token's passes need, so one does it.
DEVICE void clear_queries(const WriteParams &params) {
  const SectionParams &section = params.sections[WRITE_Q];
#pragma unroll 1
  for (int head = 0; head < section.heads && blockIdx.y == 0; ++head)
    if (8 * int(threadIdx.x) < section.head_dim)
      reinterpret_cast<uint4 *>(
          u64(section.target.data) +
          TokenPlace{0, blockIdx.x}.offset(section.target, head))[threadIdx.x] = {};
}

DEVICE void write_token(const WriteParams &params) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  for_each_pass(params, shared,
                [&](const Pass &pass, Slots *slots) { start_inputs(params, pass, slots); });
  ptx::cp_async_commit();

  if (find_warp_index() == 0) {
    const Token found = locate_token(params, int(blockIdx.x));
    if (lane_index() == 0)
      shared.token = found;
    find_turns(params, shared, found.position);
  }
  ptx::sync_block();
  const Token &token = shared.token;
  const Rotation rotation(params, shared);
  ptx::cp_async_wait<0>();

  if (!token.exists) {
    if (params.layer.queries.clears_padding)
      clear_queries(params);
    return;
  }
  for_each_pass(params, shared, [&](const Pass &pass, Slots *slots) {
    const bool has_norm = pass.section.norm_weights != nullptr;
    Head x;
    read_inputs(x, params, pass, slots);
    if (has_norm && !params.norm_after_rope)
      normalise(x, params, pass);
    if (params.rope.channels != 0 && pass.kind != WRITE_V)
      rotation.apply(x);
    if (has_norm && params.norm_after_rope)
      normalise(x, params, pass);
    store(x, params, pass, token);
  });
}

// What the compiler may know of a plain call.
DEVICE WriteParams without_options(const WriteParams &params) {
  WriteParams known = params;
  known.int32_input = 0;
  known.lane_shift = PLAIN_LANE_SHIFT;
#pragma unroll
  for (SectionParams &section : known.sections) {
    section.is_affine = 0;
    section.norm_weights = nullptr;
  }
  return known;
}

} // namespace

KERNEL_TRAITS(.op = "cache_write", .role = "write", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(WriteParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = kBlocksPerSm,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(WriteProperties, .dtype = Format::kDtype, .head_dim = {8, HEAD_DIM, 8},
                  .head_dim_v = {8, HEAD_DIM, 8}, .latent = {0, kServesLatent},
                  .lane_channels = 8 * kChunks)

KERNEL_ENTRY(WriteParams, kRegisters) {
  await_previous_kernel();
  if (kChunks > 1 || params.has_options == 1)
    write_token(params);
  else
    write_token(without_options(params));
}

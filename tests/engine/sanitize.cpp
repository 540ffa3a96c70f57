// Runs the thread pool and every kernel on awkward sizes, for the sanitizers and for qemu.
#include <cstdio>
#include <deque>
#include <numeric>
#include <random>

#include "program.cpp"

constexpr int TOKENS = 37, VOCABULARY = 70, HIDDEN = 140, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 20;
constexpr int BLOCK_SIZE = 8, BLOCKS = ceil_div(TOKENS, BLOCK_SIZE);
constexpr int SLACK = 64;  // floats that a vector load may read past the cache's end

// Every array is an allocation of its own, so that the sanitizer sees its edges.
std::deque<std::vector<float>> arrays;
std::minstd_rand chance;

float* floats(size_t count) {
  auto& array = arrays.emplace_back(count);
  for (size_t i = 0; i < count; i++) array[i] = float(chance() % 9973) / 25000 - 0.2f;
  return array.data();
}

Rows rows(int width) {
  int stride = round_up(width, PANEL) + 16;
  return {floats(TOKENS * stride), stride, width};
}

// Only some formats can be made from floats. For the others, small bytes pass for blocks.
Matrix packed(Context* context, int64_t format, int outputs, int inputs) {
  bool rounded = format <= ROTATED8;
  if (!rounded && inputs % QUANT_BLOCK) format = ROTATED8, rounded = true;
  Matrix source{reinterpret_cast<char*>(floats(outputs * inputs)), FLOAT32, outputs, inputs};
  if (!rounded) {
    source.format = format;
    // All of them: Q8_0 reads over a byte a weight, and a float's bytes may spell a NaN scale.
    std::generate_n(source.data, sizeof(float) * outputs * inputs, [] { return chance() % 7; });
  }
  Matrix matrix{nullptr, format, outputs, inputs};
  matrix.data = reinterpret_cast<char*>(floats(td_packed_bytes(&matrix) / sizeof(float)));
  td_pack(context, &source, &matrix);
  return matrix;
}

Cache cache(int64_t format, int width) {
  int stride = BLOCK_SIZE * width;
  return {floats(BLOCKS * stride / (format == FLOAT32 ? 1 : 2) + SLACK), format, stride,
          BLOCK_SIZE};
}

std::vector<float> logits(int threads, int64_t format) {
  chance.seed(1);
  Context* context = td_open(threads);
  std::deque<Op> ops;
  auto add = [&](Kind kind, Rows input, int width, int outputs = 0, int inputs = HIDDEN) -> Op& {
    Op& op = ops.emplace_back();
    op.kind = kind, op.input = input, op.output = rows(width), op.epsilon = 1e-5;
    if (outputs) op.matrix = packed(context, format, outputs, inputs);
    return op;
  };
  constexpr int QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH = HEADS * HEAD_DIM, EXPERT_COUNT = 3;
  int64_t cached = format % 3;
  Op& embed = add(EMBED, {}, HIDDEN, VOCABULARY);
  Op& rotary = add(ROTARY, {}, HEAD_DIM);
  rotary.frequencies = floats(HEAD_DIM / 2), rotary.scale = 1;
  Op& qkv = add(LINEAR, embed.output, QKV, QKV);
  qkv.norm = floats(HIDDEN + PANEL), qkv.bias = floats(QKV + PANEL);  // padded as `vector` pads
  Op& attend = add(ATTENTION, qkv.output, WIDTH);
  Attention& a = attend.attention;
  a.heads = HEADS, a.kv_heads = KV_HEADS, a.head_dim = HEAD_DIM, a.window = 19;
  a.scale = 0.2, a.softcap = 30, a.sinks = floats(HEADS), attend.extra = rotary.output;
  attend.cache = cache(cached, 2 * KV_HEADS * HEAD_DIM);

  Op& gates = add(LINEAR, embed.output, 2 * HEADS, 2 * HEADS);
  Op& delta = add(SCAN, qkv.output, WIDTH);
  delta.recurrence = {floats(4 * QKV + PANEL), 4, KV_HEADS, HEADS, HEAD_DIM, HEAD_DIM, false,
                      floats(HEADS), floats(HEADS), format % 2 ? floats(HEADS) : nullptr,
                      floats(WIDTH * HEAD_DIM), 0};
  delta.extra = gates.output, delta.norm = floats(HEAD_DIM);
  delta.cache = cache(cached, QKV + 2 * HEADS);
  Op& convolve = add(CONVOLVE, delta.output, WIDTH);
  convolve.recurrence.taps = floats(3 * WIDTH + PANEL), convolve.recurrence.tap_count = 3;
  convolve.cache = cache(cached, WIDTH);
  Op& multiply = add(MULTIPLY, attend.output, WIDTH);
  multiply.extra = convolve.output, multiply.activation = SIGMOID;
  Op& output = add(LINEAR, multiply.output, HIDDEN, HIDDEN, WIDTH);
  output.extra = embed.output;

  Matrix gate_up[EXPERT_COUNT], down[EXPERT_COUNT];
  for (Matrix& matrix : gate_up) matrix = packed(context, format, 96, HIDDEN);
  for (Matrix& matrix : down) matrix = packed(context, format, HIDDEN, 48);
  Op& routed = add(EXPERTS, output.output, HIDDEN);
  routed.experts = {gate_up, down, EXPERT_COUNT, 2, true, format % 2, true, false, 0,
                    nullptr, nullptr, nullptr, nullptr};
  routed.extra = gates.output;
  Op& sum = add(ADD, routed.output, HIDDEN);
  sum.scale = 0.5, sum.norm = floats(HIDDEN), sum.extra = output.output;
  Op& gated = add(GATED, sum.output, QUANT_BLOCK, 2 * QUANT_BLOCK);
  Op& select = add(SELECT, gated.output, QUANT_BLOCK);
  Op& head = add(HEAD, select.output, VOCABULARY, VOCABULARY, QUANT_BLOCK);
  select.selected = head.selected = true;
  std::vector<int32_t> first_ranks(VOCABULARY), offsets(VOCABULARY), adapters(TOKENS);
  for (int strip = 0; strip < VOCABULARY; strip++) offsets[strip] = strip * RANK_TILE;
  for (int token = 0; token < TOKENS; token++) adapters[token] = token % 5 ? 0 : -1;
  LowRank loras[2];
  for (Op* op : {&qkv, &head}) {
    float* down = floats(RANK_TILE * round_up(op->matrix.inputs, LORA_STRIP));
    float* up = floats(RANK_TILE * round_up(op->matrix.outputs, PANEL));
    op->loras = &(loras[op == &head] = {FLOAT32, RANK_TILE, down, up, floats(RANK_TILE),
                                        first_ranks.data(), offsets.data()});
  }

  std::vector<int32_t> counting(TOKENS);
  std::iota(counting.begin(), counting.end(), 0);
  std::vector<int32_t> starts{0, TOKENS}, last{TOKENS - 1}, scans{0, 0, TOKENS};
  std::vector<uint32_t> mask(ceil_div(VOCABULARY, 32), ~0u);
  Batch batch{};
  batch.tokens = TOKENS, batch.spans = batch.logit_count = 1;
  batch.table_width = BLOCKS, batch.mask_words = mask.size();
  batch.token_ids = batch.positions = batch.slots = batch.block_tables = counting.data();
  batch.query_starts = starts.data(), batch.logit_rows = last.data(), batch.masks = mask.data();
  batch.scans = scans.data(), batch.adapters = adapters.data();
  for (const Op& op : ops) td_run(context, &op, 1, &batch);
  td_close(context);
  return {head.output[0], head.output[0] + VOCABULARY};
}

bool pool_runs_each_item_once() {
  Pool pool(4);
  for (int round = 0; round < 3000; round++) {
    std::vector<int> runs(round % 23);
    pool.for_each(runs.size(), [&](int item) { runs[item]++; });
    if (std::count(runs.begin(), runs.end(), 1) != int(runs.size())) return false;
    if (round % 500 == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // workers sleep
  }
  return true;
}

// Prints each format's logits, and fails if they depend on the threads.
int main() {
  bool right = pool_runs_each_item_once();
  for (int64_t format = FLOAT32; format <= MXFP4;
       format = std::max<int64_t>(format + 1, FIXED12)) {
    std::vector<float> found = logits(1, format);
    right &= found == logits(3, format);
    for (float logit : found) std::printf("%g ", logit);
    std::puts("");
  }
  return !right;
}

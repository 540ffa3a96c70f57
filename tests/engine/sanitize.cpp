// Runs the thread pool and every kernel on awkward sizes, for ASan, UBSan and TSan to watch.
#include <cstdio>
#include <deque>
#include <numeric>

#include "program.cpp"

constexpr int TOKENS = 37, VOCABULARY = 70, HIDDEN = 140, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 20;
constexpr int BLOCK_SIZE = 8, BLOCKS = ceil_div(TOKENS, BLOCK_SIZE);
constexpr int SLACK = 64;  // floats that a vector load may read past the cache's end

// Every array is an allocation of its own, so that the sanitizer sees its edges.
std::deque<std::vector<float>> arrays;

float* floats(size_t count) {
  auto& array = arrays.emplace_back(count);
  for (size_t i = 0; i < count; i++) array[i] = float(i * 37 % 101) / 256 - 0.2f;
  return array.data();
}

Rows rows(int width) {
  int stride = round_up(width, PANEL) + 16;
  return {floats(TOKENS * stride), stride};
}

Matrix packed(Context* context, int64_t format, int outputs, int inputs) {
  Matrix source{reinterpret_cast<char*>(floats(outputs * inputs)), FLOAT32, outputs, inputs};
  Matrix matrix{nullptr, format, outputs, inputs};
  matrix.data = reinterpret_cast<char*>(floats(td_packed_bytes(&matrix) / sizeof(float)));
  td_pack(context, &source, &matrix);
  return matrix;
}

std::vector<float> logits(int threads, int64_t format) {
  Context* context = td_open(threads);
  std::deque<Op> ops;
  auto add = [&](Kind kind, Rows input, int width, int outputs = 0, int inputs = HIDDEN) -> Op& {
    Op& op = ops.emplace_back();
    op.kind = kind, op.input = input, op.output = rows(width), op.epsilon = 1e-5;
    if (outputs) op.matrix = packed(context, format, outputs, inputs);
    return op;
  };
  constexpr int QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM, STRIDE = 2 * KV_HEADS * BLOCK_SIZE * HEAD_DIM;
  Op& embed = add(EMBED, {}, HIDDEN, VOCABULARY);
  Op& rotary = add(ROTARY, {}, HEAD_DIM);
  rotary.frequencies = floats(HEAD_DIM / 2), rotary.attention.head_dim = HEAD_DIM;
  Op& qkv = add(LINEAR, embed.output, QKV, QKV);
  qkv.norm = floats(HIDDEN), qkv.bias = floats(round_up(QKV, PANEL));
  Op& attend = add(ATTENTION, qkv.output, HEADS * HEAD_DIM);
  Attention& a = attend.attention;
  a.cache = floats(BLOCKS * STRIDE + SLACK), a.block_stride = STRIDE, a.block_size = BLOCK_SIZE;
  a.heads = HEADS, a.kv_heads = KV_HEADS, a.head_dim = HEAD_DIM, a.window = 19;
  a.scale = 0.2, a.softcap = 30, attend.extra = rotary.output;
  Op& output = add(LINEAR, attend.output, HIDDEN, HIDDEN, HEADS * HEAD_DIM);
  output.extra = embed.output;
  Op& gated = add(GATED, output.output, 48, 96);
  Op& select = add(SELECT, gated.output, 48);
  Op& head = add(HEAD, select.output, VOCABULARY, VOCABULARY, 48);
  select.selected = head.selected = true;

  std::vector<int32_t> counting(TOKENS);
  std::iota(counting.begin(), counting.end(), 0);
  std::vector<int32_t> starts{0, TOKENS}, last{TOKENS - 1};
  std::vector<uint32_t> mask(ceil_div(VOCABULARY, 32), ~0u);
  Batch batch{};
  batch.tokens = TOKENS, batch.spans = batch.logit_count = 1;
  batch.table_width = BLOCKS, batch.mask_words = mask.size();
  batch.token_ids = batch.positions = batch.slots = batch.block_tables = counting.data();
  batch.query_starts = starts.data(), batch.logit_rows = last.data(), batch.masks = mask.data();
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
    if (round % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));  // workers sleep
  }
  return true;
}

int main() {
  bool right = pool_runs_each_item_once();
  for (int64_t format : {FLOAT32, FIXED12, FIXED8}) right &= logits(1, format) == logits(3, format);
  std::puts(right ? "right" : "wrong");
}

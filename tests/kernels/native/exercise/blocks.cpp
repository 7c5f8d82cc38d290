// Checks of the fused operations, on one to four threads.
#include <deque>

#include "scalar_blocks.h"

namespace {

using scalar::append;
using scalar::Row;

template <class T>
T any_of(std::initializer_list<T> choices) {
  return choices.begin()[pick(0, choices.size() - 1)];
}

Type any_type() { return Type(pick(kFloat32, kBfloat16)); }

Layout int4() {
  Layout format{};
  format.group_size = 32, format.bits = 4, format.scale_type = kFloat16;
  return format;
}

// Makes the random arguments of one check, and owns their memory.
class Case {
 public:
  const Type type;  // the model's
  const int64_t batch, tokens;

  Case(Type type, int64_t batch, int64_t tokens, Layout format = int4(), bool has_zeros = true)
      : type(type), batch(batch), tokens(tokens), format_(format), has_zeros_(has_zeros) {}

  int64_t count() const { return batch * tokens; }

  Values values(Type stored, int64_t size, double largest = 1) {
    const Values made{memory_.emplace_back(size * hfq::size_of(stored)).data(), stored};
    for (int64_t i = 0; i < size; ++i) scalar::set(made, i, pick(-128, 128) * largest / 128);
    return made;
  }

  Rows rows(Type stored, int64_t width, int64_t out_width) {
    const Values x = values(stored, count() * width), out = values(stored, count() * out_width);
    return {x, out, batch, tokens, width, type, pick(1, 4)};
  }

  // Heads may have unused room between them, but the last row ends where the memory does.
  Strided strided(Type stored, int64_t batches, int64_t heads, int64_t positions, int64_t size) {
    const int64_t head = (positions + pick(0, 2)) * size;
    const Values all = values(stored, (batches * heads - 1) * head + positions * size);
    return {all.data, stored, batches > 1 ? heads * head : 0, heads > 1 ? head : 0,
            positions > 1 ? size : 0};
  }

  Norm norm(int64_t size) { return {values(any_type(), size, 0.25), size, 0.01, 1}; }
  Norm norm_or_none(int64_t size) { return pick(0, 2) ? norm(size) : Norm{}; }

  Matrix unpacked(int64_t rows, int64_t columns, int64_t experts = 1) {
    Layout& layout = layouts_.emplace_back();
    layout.experts = experts, layout.rows = rows, layout.columns = columns;
    layout.is_unpacked = true, layout.float_type = any_type();
    const Values weight = values(layout.float_type, experts * rows * columns, 0.25);
    return {{&layout, static_cast<const uint8_t*>(weight.data)}, bias(experts * rows)};
  }

  Matrix packed(int64_t rows, int64_t columns, int64_t experts = 1) {
    const Packed& made = packed_.emplace_back(format_, rows, columns, has_zeros_, experts);
    scalar::packed_weights[&made.layout] = &made;
    return {made.weight(), bias(experts * rows)};
  }

  Matrix matrix(int64_t rows, int64_t columns, int64_t experts = 1) {
    return pick(0, 2) ? packed(rows, columns, experts) : unpacked(rows, columns, experts);
  }

  Mlp mlp(int64_t width, int64_t experts = 1) {
    const int64_t half = pick(1, 35), parts = pick(1, 2);
    Mlp made{{}, matrix(width, half, experts), pick(0, 1) ? kSilu : kNoGate, 1.702, 0.5};
    for (int64_t i = 0; i < parts; ++i) made.up[i] = matrix(2 * half / parts, width, experts);
    return made;
  }

  Moe moe(int64_t width) {
    const int64_t groups = pick(1, 4), size = pick(2, 5), experts = groups * size;
    const int64_t top_groups = pick(1, groups), top_k = pick(1, std::min<int64_t>(size, 3));
    const Values choice_bias = pick(0, 1) ? values(any_type(), experts, 0.125) : Values{};
    return {{unpacked(experts, width), choice_bias, top_k, pick(0, 1), pick(0, 1), groups,
             top_groups, 1.5},
            mlp(width, experts),
            pick(0, 1) ? mlp(width) : Mlp{},
            pick(0, 1) ? unpacked(1, width) : Matrix{}};
  }

  Heads heads(int64_t size) {
    const int64_t keys = pick(1, 2), queries = keys * pick(1, 3);
    return {queries,
            keys,
            size,
            pick(0, 3) > 0,
            norm_or_none(size * any_of({int64_t(1), queries})),
            norm_or_none(size * any_of({int64_t(1), keys})),
            any_of<double>({0.75, INFINITY})};
  }

  Scoring scoring(const Heads& heads) {
    return {2 / std::sqrt(heads.size), any_of({0., 1.5}),
            pick(0, 1) ? values(any_type(), heads.query_heads, 4) : Values{}};
  }

  LayerCache cache(const Heads& heads, int64_t value_size, int64_t length) {
    return {strided(type, batch, heads.key_heads, length, heads.size),
            strided(type, batch, heads.key_heads, length, value_size), length};
  }

  // Random codes, whose numbers lie within about -1 to 1. The span may be empty.
  CodedSpan coded(const Heads& heads, int64_t value_size) {
    const int64_t bits = any_of({4, 8}), blocks = any_of({1, 2, 4, 5, 9});
    const int64_t grid_bytes = 2 * hfq::size_of(type), count = batch * heads.key_heads * blocks;
    const int64_t key_bytes = heads.size * (grid_bytes + 8 * bits);
    const int64_t bytes = key_bytes + 64 * grid_bytes + value_size * 8 * bits, words = bytes / 4;
    std::vector<uint8_t>& memory = memory_.emplace_back(count * bytes);
    for (uint8_t& byte : memory) byte = uint8_t(pick(0, 255));
    for (int64_t matrix = 0; matrix < 2 * count; ++matrix) {
      const Values grids{&memory[matrix / 2 * bytes + matrix % 2 * key_bytes], type};
      const int64_t rows = matrix % 2 ? 64 : heads.size;
      for (int64_t row = 0; row < rows; ++row) {
        scalar::set(grids, row, pick(1, 8) / 4. / (1 << bits));
        scalar::set(grids, rows + row, pick(-8, 0) / 8.);
      }
    }
    return {reinterpret_cast<const uint32_t*>(memory.data()),
            heads.key_heads * blocks * words,
            blocks * words,
            words,
            bits,
            pick(0, 1) * pick(0, 64 * blocks),
            64 * blocks};
  }

  Positions positions(const Heads& heads, int64_t length) {
    const int64_t size = 2 * pick(0, heads.size / 2), batches = pick(0, 1) ? batch : 1;
    return {strided(any_type(), batches, 1, tokens, size),
            strided(any_type(), batches, 1, tokens, size),
            pick(0, 2) ? mask(heads.query_heads, length) : Strided{}, size, pick(0, 1)};
  }

  // `stored` is the narrowest type that the result has been through.
  void expect_close(const char* what, Status status, Values actual, const Row& exact, Type stored) {
    const Row wide = scalar::get_row(actual, 0, exact.size());
    // With int8 activations, a hidden value at a rounding boundary may take the next code.
    const bool is_coarse = stored == kBfloat16 || format_.int8_activations;
    expect(what, status, {wide.begin(), wide.end()}, exact,
           is_coarse            ? 0x1p-6
           : stored == kFloat16 ? 0x1p-10
                                : 2e-5);
  }

 private:
  Values bias(int64_t size) { return pick(0, 1) ? values(any_type(), size, 0.25) : Values{}; }

  // Each row shows one range of keys, which may be empty and may have holes.
  Strided mask(int64_t heads, int64_t length) {
    const int64_t sizes[] = {pick(0, 1) ? batch : 1, pick(0, 1) ? heads : 1,
                             pick(0, 1) ? tokens : 1};
    const bool is_boolean = pick(0, 1), is_plain = pick(0, 1);
    const Strided made =
        strided(is_boolean ? kInt8 : any_type(), sizes[0], sizes[1], sizes[2], length);
    for (int64_t i = 0; i < sizes[0] * sizes[1] * sizes[2]; ++i) {
      const Values row =
          scalar::at(made, i / sizes[2] / sizes[1], i / sizes[2] % sizes[1], i % sizes[2]);
      const int64_t first = pick(0, 1) * pick(0, length), end = pick(first, 2 * length);
      for (int64_t key = 0; key < length; ++key) {
        const bool is_seen = key >= first && key < end && (is_plain || pick(0, 3));
        const double added = is_plain ? 0 : pick(-1, 1);
        scalar::set(row, key, is_boolean ? is_seen : is_seen ? added : -INFINITY);
      }
    }
    return made;
  }

  const Layout format_;
  const bool has_zeros_;
  std::deque<std::vector<uint8_t>> memory_;
  std::deque<Layout> layouts_;
  std::deque<Packed> packed_;
};

// Joins f(row number, that row of x) for all the rows.
template <class F>
Row for_each_row(const Rows& rows, F f) {
  Row all;
  for (int64_t row = 0; row < rows.batch * rows.tokens; ++row)
    append(all, f(row, scalar::get_row(rows.x, row * rows.width, rows.width)));
  return all;
}

void check_norms() {
  Case c(kFloat32, 1, pick(1, 12));
  const int64_t size = pick(1, 40), width = size * pick(1, 3);
  const Rows rows = c.rows(kFloat32, width, width);
  const Norm before = c.norm(size), after = c.norm_or_none(size);
  Row exact = for_each_row(rows, [&](int64_t, Row x) { return scalar::normalized(before, x); });
  c.expect_close("pre_norm", hfq_pre_norm(&rows, &before), rows.out, exact, kFloat32);
  scalar::add(exact, 0.5,
              for_each_row(rows, [&](int64_t, Row x) { return scalar::normalized(after, x); }));
  c.expect_close("post_norm", hfq_post_norm(&rows, &after, 0.5), rows.out, exact, kFloat32);
}

// Some rows span several of the segments that the 16-bit kernel rounds alone.
void check_projections(Case c) {
  const int64_t width = c.tokens < 20 && pick(0, 1) ? pick(250, 600) : pick(1, 100);
  const int64_t first = pick(1, 9), second = pick(1, 53);
  const Matrix matrices[] = {c.unpacked(first, width), c.packed(second, width)};
  const Rows rows = c.rows(pick(0, 1) ? c.type : kFloat32, width, first + second);
  const Row exact =
      for_each_row(rows, [&](int64_t, Row x) { return scalar::project(matrices, 2, x); });
  c.expect_close("projections", hfq_projections(&rows, matrices, 2), rows.out, exact, c.type);
}

void check_feed_forward(Case c) {
  const int64_t width = pick(8, 40);
  const Rows rows = c.rows(pick(0, 1) ? c.type : kFloat32, width, width);
  const Mlp mlp = c.mlp(width);
  Row exact = for_each_row(rows, [&](int64_t, Row x) { return scalar::mlp(mlp, x); });
  c.expect_close("gated_mlp", hfq_gated_mlp(&rows, &mlp), rows.out, exact, c.type);
  const Moe moe = c.moe(width);
  exact = for_each_row(rows, [&](int64_t, Row x) { return scalar::moe(moe, x); });
  c.expect_close("moe_block", hfq_moe_block(&rows, &moe), rows.out, exact, c.type);
}

// Whatever a router picks for such tokens, it must stay within the stack of experts.
void check_router_on_nan() {
  Case c(kFloat32, 1, 9);
  const Rows rows = c.rows(kFloat32, 8, 8);
  const Moe moe = c.moe(8);
  for (int64_t row = 1; row < 9; ++row)
    scalar::set(rows.x, 8 * row + row % 8, any_of({NAN, INFINITY, -INFINITY}));
  const Row first_row = scalar::moe(moe, scalar::get_row(rows.x, 0, 8));
  c.expect_close("a token beside NaN", hfq_moe_block(&rows, &moe), rows.out, first_row, kFloat32);
}

void check_rotary_append() {
  Case c(any_type(), pick(1, 3), pick(1, 6));
  const Heads heads = c.heads(pick(1, 70));
  const int64_t queries = heads.query_heads * heads.size, length = c.tokens + pick(0, 3);
  const Rows rows = c.rows(kFloat32, queries + 2 * heads.key_heads * heads.size, queries);
  const Positions where = c.positions(heads, length);
  const LayerCache cache = c.cache(heads, heads.size, length);
  const LayerCache exact_cache = c.cache(heads, heads.size, length);
  const Row exact = for_each_row(rows, [&](int64_t row, Row x) {
    return scalar::rotary_append(x, heads, where, exact_cache, scalar::token_of(rows, row));
  });
  const Status status = hfq_rotary_append(&rows, &heads, &where, &cache);
  c.expect_close("queries", status, rows.out, exact, kFloat32);
  for (Strided LayerCache::* part : {&LayerCache::keys, &LayerCache::values}) {
    auto last = [&](const LayerCache& each) {
      return scalar::at(each.*part, c.batch - 1, heads.key_heads - 1, length - 1);
    };
    const Row appended = scalar::get_row(last(exact_cache), 0, heads.size);
    c.expect_close("cache", status, last(cache), appended, c.type);
  }
}

void check_attention(int64_t tokens, int64_t largest_size, bool has_codes = false) {
  Case c(any_type(), pick(1, 2), tokens);
  const auto any_size = [&] { return hfq::round_up(pick(1, largest_size), has_codes ? 8 : 1); };
  const Heads heads = c.heads(any_size());
  const int64_t value_size = any_size();
  const int64_t length = std::max(tokens, any_of<int64_t>({1, 63, 64, 65, 127, 128, 129, 259}));
  const Rows rows =
      c.rows(pick(0, 1) ? c.type : kFloat32, value_size, heads.query_heads * value_size);
  const Strided query =
      c.strided(Type(rows.x.type), c.batch, heads.query_heads, tokens, heads.size);
  const Scoring scoring = c.scoring(heads);
  LayerCache cache = c.cache(heads, value_size, length);
  if (has_codes) cache.coded = c.coded(heads, value_size);
  const Positions where = c.positions(heads, cache.coded.end - cache.coded.first + length);
  const Row exact = for_each_row(rows, [&](int64_t row, Row) {
    const scalar::Token token = scalar::token_of(rows, row);
    Row joined;
    for (int64_t head = 0; head < heads.query_heads; ++head)
      append(joined,
             scalar::get_row(scalar::at(query, token.batch, head, token.index), 0, heads.size));
    return scalar::attention(joined, heads, scoring, where, cache, token, value_size);
  });
  const Status status = hfq_attention(&rows, &query, &heads, &scoring, &where, &cache);
  c.expect_close("attention", status, rows.out, exact, Type(rows.out.type));
}

Layer any_layer(Case& c, int64_t width, bool is_moe) {
  Layer layer{c.norm_or_none(width), c.norm_or_none(width), c.norm(width), c.norm_or_none(width)};
  layer.heads = c.heads(pick(2, 20));
  const int64_t queries = layer.heads.query_heads * layer.heads.size;
  const int64_t keys = layer.heads.key_heads * layer.heads.size, parts = any_of({1, 3});
  layer.qkv[0] = c.matrix(parts == 1 ? queries + 2 * keys : queries, width);
  for (int64_t i = 1; i < parts; ++i) layer.qkv[i] = c.matrix(keys, width);
  layer.output = c.matrix(width, queries);
  layer.scoring = c.scoring(layer.heads);
  layer.residual_scale = 0.5;
  if (!is_moe) return layer.mlp = c.mlp(width), layer;
  // Every expert is picked, so that rounding cannot send a token elsewhere.
  layer.moe.router = {c.unpacked(2, width), {}, 2, true, false, 1, 1, 1};
  layer.moe.experts = c.mlp(width, 2);
  return layer;
}

void check_layers(Case c) {
  const int64_t width = pick(16, 40), length = c.tokens + pick(0, c.batch < 4 ? 140 : 4);
  const Rows rows = c.rows(kFloat32, width, 0);
  std::vector<Row> hidden;
  for (int64_t row = 0; row < c.count(); ++row)
    hidden.push_back(scalar::get_row(rows.x, row * width, width));
  Layer layers[2];
  Positions where[2];
  LayerCache caches[2];
  for (int i = 0; i < 2; ++i) {
    const Heads& heads = (layers[i] = any_layer(c, width, i)).heads;
    where[i] = c.positions(heads, length), caches[i] = c.cache(heads, heads.size, length);
  }
  // The library goes first, so that it cannot read what the scalar code appends to the caches.
  const Status status = hfq_decoder_layers(&rows, layers, where, caches, 2);
  for (int i = 0; i < 2; ++i) scalar::decoder_layer(rows, hidden, layers[i], where[i], caches[i]);
  const Row exact = for_each_row(rows, [&](int64_t row, Row) { return hidden[row]; });
  c.expect_close("decoder_layers", status, rows.x, exact, c.type);
}

}  // namespace

void check_blocks() {
  for_formats({-1, 16, 96}, [](const Layout& format, bool has_zeros) {
    // Thirteen tokens are the most that every build gives to the 16-bit kernel.
    check_projections({kBfloat16, 1, any_of({1, 2, 7, 13}), format, has_zeros});
    check_projections({any_type(), 1, any_of({3, 15, 15, 131}), format, has_zeros});
    check_feed_forward({any_type(), 1, pick(1, 9), format, has_zeros});
  });
  for (int i = 0; i < 30; ++i) check_norms(), check_rotary_append(), check_router_on_nan();
  for (int i = 0; i < 40; ++i) check_attention(any_of({1, 1, 2, 3, 7}), 140);
  for (int i = 0; i < 20; ++i) check_attention(any_of({16, 17, 17, 70}), 20);
  for (int i = 0; i < 6; ++i) check_attention(any_of({17, 40}), 140);
  for (int i = 0; i < 24; ++i) check_attention(any_of({1, 1, 1, 2, 3}), 136, true);
  for (int i = 0; i < 8; ++i) check_attention(any_of({16, 17, 17}), 24, true);
  for (Type type : {kFloat32, kFloat16, kBfloat16}) {
    for (int64_t tokens : {1, 1, 1, 5, 16, 17}) check_layers({type, pick(1, 3), tokens});
    check_layers({type, 23, 17});  // more rows than one piece holds
    check_feed_forward({type, 1, 391});
  }
}

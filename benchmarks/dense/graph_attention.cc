// oneDNN's own fused attention, which it finds as a pattern in a graph.

#include <cmath>

#include "benchmarks/dense/onednn.h"
#include "benchmarks/dense/operations.h"
#include "oneapi/dnnl/dnnl_graph.hpp"

namespace lockstep::benchmarks {
namespace {

namespace graph = dnnl::graph;
using Value = graph::logical_tensor;

// The first four are the places of the call's tensors too.
enum : uint8_t { kQuery, kKey, kValue, kOut, kMask, kScores, kMasked, kWeights };

// oneDNN wants [batch, heads, rows, columns], and another axis after the heads for their groups.
Value::dims WithGroups(const Attention& s, Value::dims five) {
  if (s.group == 1) five.erase(five.begin() + 2);
  return five;
}

graph::graph GraphOf(const Attention& s, const std::array<Value, 5>& ports) {
  const auto scores = [&](size_t id) {
    return Value(id, Value::data_type::f32,
                 WithGroups(s, {s.batch, s.heads / s.group, s.group, s.length, s.length}),
                 Value::layout_type::strided);
  };
  graph::graph all(dnnl::engine::kind::cpu);
  graph::op score(0, graph::op::kind::MatMul, {ports[kQuery], ports[kKey]}, {scores(kScores)});
  all.add_op(score.set_attr(graph::op::attr::transpose_b, true));
  if (s.causal)
    all.add_op({1, graph::op::kind::Add, {scores(kScores), ports[kMask]}, {scores(kMasked)}});
  graph::op softmax(2, graph::op::kind::SoftMax, {scores(s.causal ? kMasked : kScores)},
                    {scores(kWeights)});
  all.add_op(softmax.set_attr<int64_t>(graph::op::attr::axis, -1));
  all.add_op({3, graph::op::kind::MatMul, {scores(kWeights), ports[kValue]}, {ports[kOut]}});
  all.finalize();
  return all;
}

}  // namespace

std::optional<Contender> GraphAttention(const Attention& s, Arena& arena) {
  const auto heads = [&](size_t id, int64_t group, int64_t row) {
    return Value(id, Value::data_type::f32,
                 WithGroups(s, {s.batch, s.heads / s.group, group, s.length, s.width}),
                 WithGroups(s, {s.length * row, group * s.width, s.width, row, 1}));
  };
  const std::array ports = {
      heads(kQuery, s.group, s.query_row()), heads(kKey, 1, s.key_row()),
      heads(kValue, 1, s.key_row()), heads(kOut, s.group, s.query_row()),
      Value(kMask, Value::data_type::f32, WithGroups(s, {1, 1, 1, s.length, s.length}),
            Value::layout_type::strided)};
  std::vector<graph::partition> partitions = GraphOf(s, ports).get_partitions();
  if (partitions.size() != 1 || !partitions[0].is_supported()) return std::nullopt;

  float* mask = arena.Floats(s.length * s.length).data();
  for (int64_t i = 0; i < s.length; ++i)
    std::fill(mask + i * s.length + i + 1, mask + (i + 1) * s.length, -INFINITY);
  std::vector<Value> inputs = partitions[0].get_input_ports();
  std::vector<graph::tensor> operands;
  operands.reserve(inputs.size());
  for (Value& input : inputs) {
    input = ports.at(input.get_id());
    operands.emplace_back(input, Engine(), mask);
  }
  return Contender{kOneDnn, "graph SDPA",
                   [compiled = partitions[0].compile(inputs, {ports[kOut]}, Engine()), inputs,
                    operands, results = std::vector{graph::tensor(ports[kOut], Engine(), nullptr)},
                    stream = dnnl::stream(Engine())](Addresses t) mutable {
                     for (size_t i = 0; i < inputs.size(); ++i) {
                       const size_t id = inputs[i].get_id();
                       if (id != kMask) operands[i].set_data_handle(t[id]);
                     }
                     results[0].set_data_handle(t[kOut]);
                     compiled.execute(stream, operands, results);
                     stream.wait();
                   }};
}

}  // namespace lockstep::benchmarks

#include "benchmarks/dense/cases.h"

namespace lockstep::benchmarks {
namespace {

namespace dense = runtime::dense;

template <typename Layer>
struct Named {
  const char* name;
  Layer layer;
};

// The models of benchmarks/speed.py have the batches that they have there.
constexpr Named<Linear> kLinear[] = {
    {"small GPT-2, QKV", {1024, 256, 768}},
    {"small GPT-2, up", {1024, 256, 1024}},
    {"small GPT-2, down", {1024, 1024, 256}},
    {"small GPT-2, head", {1024, 256, 8192}},
    {"GPT-2 124M, merge", {512, 768, 768}},
    {"GPT-2 124M, up", {512, 768, 3072}},
    {"GPT-2 124M, down", {512, 3072, 768}},
    {"GPT-2 124M, head", {512, 768, 50257}},
    {"Llama, query", {1024, 384, 384}},
    {"Llama, gate", {1024, 384, 1024}},
    {"Llama, down", {1024, 1024, 384}},
    {"MLP, hidden", {64, 1024, 1024}},
    {"MLP, classifier", {64, 1024, 10}},
    {"LoRA, down", {512, 768, 8}},
    {"LoRA, up", {512, 8, 768}},
    {"LSTM, input", {4096, 256, 1024}},
};

// These shapes are in kLinear too, so the two ratios show what the skipping gains.
constexpr Named<Linear> kRectified[] = {
    {"MLP, hidden", {.rows = 64, .in = 1024, .out = 1024, .after_relu = true, .before_relu = true}},
    {"ReLU transformer, up", {.rows = 1024, .in = 256, .out = 1024, .before_relu = true}},
    {"ReLU transformer, down", {.rows = 1024, .in = 1024, .out = 256, .after_relu = true}},
};
constexpr Named<Linear> kPadded[] = {
    {"small GPT-2, up", {.rows = 1024, .in = 256, .out = 1024, .padded_to = 128}},
    {"GPT-2 124M, merge", {.rows = 512, .in = 768, .out = 768, .padded_to = 128}},
};

struct Recurrent {
  int64_t rows, width, gates;
};
constexpr Named<Recurrent> kRecurrent[] = {
    {"LSTM", {32, 256, 4}},
    {"two-way LSTM", {16, 128, 4}},
    {"GRU", {32, 256, 3}},
};

constexpr Named<Attention> kAttention[] = {
    {"small GPT-2", {8, 128, 4, 64}},
    {"GPT-2 124M", {2, 256, 12, 64}},
    {"GPT-2 124M, full context", {1, 1024, 12, 64}},
    {"Llama", {4, 256, 6, 64, true, 2}},
    {"BERT", {4, 128, 12, 64, false}},
};

constexpr Named<Convolution> kWinograd[] = {
    {"ResNet-18, stage 1", {16, 28, 64, 64, 3}},
    {"ResNet-18, stage 2", {16, 14, 128, 128, 3}},
    {"ResNet-18, stage 3", {16, 7, 256, 256, 3}},
    {"ResNet-18, stage 4", {16, 4, 512, 512, 3}},
};
constexpr Named<Convolution> kDepthwise[] = {
    {"ConvNeXt, stage 1", {8, 56, 96, 96, 7, 1, 96}},
    {"ConvNeXt, stage 3", {8, 14, 384, 384, 7, 1, 384}},
    {"ConvNeXt, stage 4", {8, 7, 768, 768, 7, 1, 768}},
    {"MobileNetV2, early", {8, 56, 144, 144, 3, 1, 144}},
    {"MobileNetV2, late", {8, 14, 384, 384, 3, 1, 384}},
    {"PVTv2, stage 1", {8, 56, 256, 256, 3, 1, 256}},
    {"ShuffleNetV2, stage 2", {8, 28, 58, 58, 3, 1, 58}},
    {"ConvMixer", {8, 16, 256, 256, 9, 1, 256}},
    {"RepLKNet, stage 4", {8, 7, 512, 512, 13, 1, 512}},
    {"RepLKNet, stage 2", {2, 28, 128, 128, 29, 1, 128}},
};
constexpr Named<Convolution> kStridedDepthwise[] = {
    {"MobileNetV2, early, strided", {8, 56, 144, 144, 3, 2, 144}},
    {"MobileNetV2, late, strided", {8, 14, 576, 576, 3, 2, 576}},
    {"EfficientNet, strided", {8, 56, 144, 144, 5, 2, 144}},
};
constexpr Named<Convolution> kGrouped[] = {
    {"ResNeXt-50, stage 1", {8, 56, 128, 128, 3, 1, 32}},
    {"ResNeXt-101 64x4d, stage 1", {8, 56, 256, 256, 3, 1, 64}},
    {"groups of four, strided", {8, 56, 128, 128, 3, 2, 32}},
    {"groups of four, wide", {8, 28, 96, 96, 7, 1, 24}},
    {"groups of two", {8, 28, 128, 128, 3, 1, 64}},
};
constexpr Named<Convolution> kPointwise[] = {
    {"MobileNetV2, expansion", {8, 56, 24, 144, 1}},
    {"MobileNetV2, projection", {8, 14, 384, 64, 1}},
    {"ResNet-50, stage 3", {8, 14, 1024, 256, 1}},
};
constexpr Named<Convolution> kUnfolded[] = {
    {"ResNet-18, stem", {16, 112, 3, 64, 7, 2}},
    {"ResNeXt-50, stage 4", {8, 7, 1024, 1024, 3, 1, 32}},
    {"AlexNet, second", {8, 27, 64, 192, 5}},
    {"ResNet-18, stage 2", {16, 28, 64, 128, 3, 2}},
    {"ResNet-18, stage 3", {16, 14, 128, 256, 3, 2}},
    {"ResNet-18, stage 4", {16, 7, 256, 512, 3, 2}},
    {"ResNet-18, shortcut", {16, 28, 64, 128, 1, 2}},
    {"ConvNeXt, downsampling", {8, 56, 96, 192, 2, 2}},
};

constexpr Named<Direction> kDirections[] = {{"forward", Direction::Forward},
                                            {"input-gradient", Direction::InputGradient},
                                            {"weight-gradient", Direction::FilterGradient}};

bool ReadsZeros(const Linear& layer, Direction direction) {
  return (layer.after_relu && direction != Direction::InputGradient) ||
         ((layer.before_relu || layer.padded_to > 0) && direction != Direction::Forward);
}

void AddProducts(std::vector<Case>& cases) {
  const auto add = [&](const std::string& routine, const std::string& name, const Linear& layer,
                       Direction direction) {
    cases.push_back(
        {routine, name, [=](Bench& bench) { return CompareLinear(bench, layer, direction); }});
  };
  for (const auto& [pass, direction] : kDirections) {
    for (const auto& [name, layer] : kLinear)
      add(std::string("gemm-") + pass, name, layer, direction);
  }
  const auto add_sparse = [&](const char* routine, std::span<const Named<Linear>> layers) {
    for (const auto& [name, layer] : layers) {
      for (const auto& [pass, direction] : kDirections) {
        if (ReadsZeros(layer, direction))
          add(routine, std::string(name) + ", " + pass, layer, direction);
      }
    }
  };
  add_sparse("sparse-relu", kRectified);
  add_sparse("sparse-padded", kPadded);
  for (const auto& [name, layer] : kRecurrent) {
    const auto [rows, width, gates] = layer;
    cases.push_back({"packed", std::string(name) + ", forward", [=](Bench& bench) {
                       return CompareRecurrent(bench, rows, gates * width, width);
                     }});
    cases.push_back({"packed", std::string(name) + ", input-gradient", [=](Bench& bench) {
                       return CompareRecurrent(bench, rows, width, gates * width);
                     }});
  }
}

void AddConvolutions(std::vector<Case>& cases, const std::string& routine,
                     PrepareConvolution prepare, std::span<const Named<Convolution>> layers,
                     std::span<const Named<Direction>> directions = kDirections) {
  for (const auto& [pass, direction] : directions) {
    for (const auto& [name, layer] : layers) {
      cases.push_back({routine + "-" + pass, name, [=](Bench& bench) {
                         return CompareConvolution(bench, prepare, layer, direction);
                       }});
    }
  }
}

}  // namespace

std::vector<Case> AllCases() {
  std::vector<Case> cases;
  AddProducts(cases);
  for (const bool gradient : {false, true}) {
    for (const auto& [name, layer] : kAttention) {
      cases.push_back({gradient ? "attention-backward" : "attention-forward", name,
                       [=](Bench& bench) { return CompareAttention(bench, layer, gradient); }});
    }
  }
  AddConvolutions(cases, "winograd", dense::PrepareWinograd, kWinograd);
  AddConvolutions(cases, "depthwise", dense::PrepareDepthwise, kDepthwise);
  AddConvolutions(cases, "depthwise", dense::PrepareDepthwise, kStridedDepthwise,
                  std::span(kDirections).last(1));
  AddConvolutions(cases, "grouped", dense::PrepareDepthwise, kGrouped);
  AddConvolutions(cases, "pointwise", dense::PreparePointwise, kPointwise);
  AddConvolutions(cases, "unfolded", dense::PrepareUnfolded, kUnfolded,
                  std::span(kDirections).last(1));
  return cases;
}

}  // namespace lockstep::benchmarks

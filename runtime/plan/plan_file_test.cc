#include "runtime/plan/plan_file.h"

#include <xxhash.h>

#include <algorithm>
#include <functional>

#include "runtime/testing/helpers.h"
#include "runtime/testing/programs.h"

namespace lockstep::runtime {
namespace {

std::string SmallPlanBytes() {
  TestProgram test = Regression(/*training=*/true);
  test.program.code = {1, 2, 3};
  EXPECT_TRUE(test.Write(TestPath("good.plan")).ok());
  return ReadFile(TestPath("good.plan"));
}

TEST(PlanFile, KeepsTheProgramAndItsInitialValues) {
  TestProgram test = Regression(/*training=*/true);
  test.initial_values[1].bytes.clear();
  const auto plan = test.WriteAndLoad(TestPath("model.plan"));
  ASSERT_OK(plan);
  const auto& states = *plan->program().states();
  EXPECT_EQ(states.Get(0)->names()->Get(1)->str(), "tied.w");
  EXPECT_THAT(ValuesOf<float>(plan->InitialValue(*states.Get(0))), testing::ElementsAre(1, 0, -1));
  EXPECT_TRUE(plan->InitialValue(*states.Get(1)).empty());
}

TEST(PlanFile, NoticesAFlippedBitInAnyByte) {
  const std::string good = SmallPlanBytes();
  const std::filesystem::path path = WriteTestFile("bad.plan", good);
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  for (int at = 0; at < std::ssize(good); ++at) {
    file.seekp(at).put(static_cast<char>(good[at] ^ 1 << at % 8)).flush();
    ASSERT_TRUE(LooksLikePlan(path)) << at;
    ASSERT_THAT(ErrorOf(Plan::Load(path)), testing::HasSubstr("checksum")) << at;
    file.seekp(at).put(good[at]);
  }
}

TEST(PlanFile, SaysWhatIsWrongWithAFile) {
  const std::string good = SmallPlanBytes();
  const auto load = [](const std::string& bytes) {
    return Plan::Load(WriteTestFile("bad", bytes));
  };
  for (const size_t length : {size_t{3}, size_t{63}, size_t{64}, good.size() - 1}) {
    EXPECT_ERROR(load(good.substr(0, length)), "cut short");
  }
  EXPECT_ERROR(load(good + '\0'), "extra bytes");
  EXPECT_ERROR(load(""), "empty");
  EXPECT_ERROR(load("func.func @main()"), "not a Lockstep plan");
  EXPECT_FALSE(LooksLikePlan(TestPath("bad")));
  EXPECT_ERROR(Plan::Load(TestPath("absent")), "No such file");

  std::string newer = good;
  newer[8] = 4;
  const uint64_t checksum = XXH3_64bits(newer.data(), 56);
  std::memcpy(&newer[56], &checksum, sizeof(checksum));
  EXPECT_ERROR(load(newer), "format version 4, newer");
}

using Commands = std::vector<std::unique_ptr<plan::CommandT>>;

Commands::iterator Find(plan::ProgramT& program, plan::Action action) {
  return std::ranges::find(program.commands, action, [](auto& c) { return c->action.type; });
}

absl::Status WriteChanged(const std::function<void(plan::ProgramT&)>& change) {
  TestProgram test = Regression(/*training=*/true);
  change(test.program);
  return test.Write(TestPath("changed.plan"));
}

TEST(PlanFile, RefusesAnInconsistentProgram) {
  using plan::Action;
  using P = plan::ProgramT;
  EXPECT_ERROR(WriteChanged([](P& p) { p.sizes[2] = {plan::SizeOp::Add, 0, 2}; }),
               "size 2: its operands do not come before it");
  EXPECT_ERROR(WriteChanged([](P& p) { p.symbols[0]->axis = 2; }), "axis 2 is out of range");
  EXPECT_ERROR(WriteChanged([](P& p) { p.buffers[0]->bytes = 999; }), "size 999 is out of range");
  EXPECT_ERROR(WriteChanged([](P& p) { p.inputs[0]->dtype = plan::DType{99}; }),
               "unknown element type 99");
  EXPECT_ERROR(WriteChanged([](P& p) { p.states[1]->names = {"w"}; }), "the name 'w' is taken");
  EXPECT_ERROR(WriteChanged([](P& p) { p.kernels.clear(); }), "kernel 0 is out of range");
  EXPECT_ERROR(WriteChanged([](P& p) { p.commands.erase(Find(p, Action::Allocate)); }),
               "is not allocated");
  EXPECT_ERROR(WriteChanged([](P& p) { p.commands.erase(Find(p, Action::Free)); }), "never freed");
  EXPECT_ERROR(WriteChanged([](P& p) { p.commands.erase(Find(p, Action::Commit)); }), "no Commit");
  EXPECT_ERROR(WriteChanged([](P& p) {
                 p.commands.push_back(std::make_unique<plan::CommandT>(**Find(p, Action::Free)));
               }),
               "is not allocated");
  EXPECT_ERROR(WriteChanged([](P& p) {
                 (*Find(p, Action::MatMul))->action.AsMatMul()->out = p.states[0]->buffer;
               }),
               "writes to a state before Commit");
  EXPECT_ERROR(WriteChanged([](P& p) { std::swap(p.outputs[0], p.outputs[1]); }), "scalar loss");
  EXPECT_FALSE(std::filesystem::exists(TestPath("changed.plan")));
}

template <typename... Actions>
absl::Status WriteWithMore(Actions... actions) {
  return WriteChanged([&](plan::ProgramT& p) {
    (p.commands.emplace_back(std::make_unique<plan::CommandT>())->action.Set(actions), ...);
  });
}

TEST(PlanFile, RefusesBodiesThatAreNotWellFormed) {
  const plan::BranchT branch;
  const plan::OtherwiseT otherwise;
  const plan::EndT end;
  EXPECT_ERROR(WriteWithMore(plan::WhileT()), "has no End");
  EXPECT_ERROR(WriteWithMore(branch, end), "it ends no body");
  EXPECT_ERROR(WriteWithMore(plan::WhileT(), otherwise, end), "it ends no body");
  EXPECT_ERROR(WriteWithMore(branch, otherwise, otherwise, end), "it ends no body");
  EXPECT_ERROR(WriteWithMore(plan::ScanT{.reads = {{0, 0}}}, end), "no buffer of its own");
}

}  // namespace
}  // namespace lockstep::runtime

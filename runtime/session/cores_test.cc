#include "runtime/session/cores.h"

#include <cstdlib>
#include <map>

#include "runtime/session/cpu_quota.h"
#include "runtime/session/device_assignment.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// The quotas, outermost first, on a machine with these files.
std::vector<double> QuotasWith(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = TestPath("root");
  std::filesystem::remove_all(root);
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  std::vector<double> cores;
  for (const CpuQuota& quota : ReadCpuQuotas(root)) cores.push_back(quota.cores);
  return cores;
}

TEST(CpuQuota, IsReadFromNestedGroupsOfVersion2) {
  EXPECT_THAT(QuotasWith({{"proc/self/cgroup", "0::/pods/pod:1/box\n"},
                          {"proc/self/mountinfo",
                           "20 1 8:1 / / rw - ext4 /dev/root rw\n"
                           "30 20 0:26 / /my\\040groups rw shared:4 - cgroup2 cgroup2 rw\n"},
                          {"my groups/pods/cpu.max", "250000 100000\n"},
                          {"my groups/pods/pod:1/cpu.max", "max 100000\n"},
                          {"my groups/pods/pod:1/box/cpu.max", "200000 50000\n"},
                          {"my groups/pods/other/cpu.max", "100000 100000\n"}}),
              ElementsAre(2.5, 4));
}

TEST(CpuQuota, IsReadFromTheSubtreeThatAContainerMountsInVersion1) {
  EXPECT_THAT(QuotasWith({{"proc/self/cgroup", "0::/\n3:cpuset:/\n2:cpu,cpuacct:/docker/a/b/c\n"},
                          {"proc/self/mountinfo",
                           "31 20 0:27 / /set rw - cgroup cgroup rw,cpuset\n"
                           "32 20 0:28 /docker/z /other rw - cgroup cgroup rw,cpu,cpuacct\n"
                           "33 20 0:28 /docker/a /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                           "34 20 0:29 / /unified rw - cgroup2 cgroup2 rw\n"},
                          {"cpu/cpu.cfs_quota_us", "300000\n"},
                          {"cpu/cpu.cfs_period_us", "100000\n"},
                          {"cpu/b/cpu.cfs_quota_us", "-1\n"},
                          {"cpu/b/cpu.cfs_period_us", "100000\n"},
                          {"cpu/b/c/cpu.cfs_quota_us", "50000\n"},
                          {"cpu/b/c/cpu.cfs_period_us", "100000\n"}}),
              ElementsAre(3, 0.5));
}

TEST(CpuQuota, IsReadAtTheRootOfANamespaceUnlessTheProcessIsOutside) {
  const auto in_group = [](const std::string& path, const std::string& limit) {
    return QuotasWith({{"proc/self/cgroup", "0::" + path + "\n"},
                       {"proc/self/mountinfo", "30 20 0:26 / /groups rw - cgroup2 cgroup2 rw\n"},
                       {"groups/cpu.max", limit}});
  };
  EXPECT_THAT(in_group("/", "200000 100000\n"), ElementsAre(2));
  EXPECT_THAT(in_group("/../other", "200000 100000\n"), IsEmpty());
  EXPECT_THAT(in_group("/", "200000 0\n"), IsEmpty());
  EXPECT_THAT(QuotasWith({}), IsEmpty());
}

TEST(Cores, AreLimitedByEachQuotaThatRanksShare) {
  const std::vector<bool> all(16, true);
  const CpuQuota pod{1, 6.5};
  EXPECT_EQ(CoresARank({{{0, 1, all, {pod}}}}, 0), 6);
  EXPECT_EQ(CoresARank({{{0, 1, all, {pod}}, {0, 2, all, {pod}}}}, 0), 2);
  EXPECT_EQ(CoresARank({{{0, 1, all, {pod}}, {1, 2, all, {pod}}}}, 0), 6);
  EXPECT_EQ(CoresARank({{{0, 1, all, {pod}}, {0, 1, all, {{2, 4}}}}}, 0), 6);
  EXPECT_EQ(CoresARank({{{0, 1, all, {pod, {2, 0.5}}}, {0, 1, all, {pod}}}}, 0), 0);
  EXPECT_EQ(CoresARank({{{0, 1, all, {{1, 64}}}}}, 0), 16);
}

TEST(Threads, AreLimitedByOmpNumThreads) {
  const auto threads = [](const char* setting, int cores, int ranks) {
    setenv("OMP_NUM_THREADS", setting, 1);
    return ThreadsARank(cores, ranks);
  };
  EXPECT_EQ(threads("4", 8, 1), 4);
  EXPECT_EQ(threads(" 4,2", 8, 2), 2);
  EXPECT_EQ(threads("1", 8, 2), 1);
  EXPECT_EQ(threads("64", 8, 1), 8);
  EXPECT_EQ(threads("4", 0, 1), 1);
  for (const char* ignored : {"", "0", "-1", "many"}) EXPECT_EQ(threads(ignored, 8, 1), 8);

  setenv("OMP_NUM_THREADS", "1", 1);
  EXPECT_EQ(DeviceAssignment::Parse("cpu:0", "").value().ThreadsARank(), 1);
  unsetenv("OMP_NUM_THREADS");
  EXPECT_EQ(ThreadsARank(8, 1), 8);
}

}  // namespace
}  // namespace lockstep::runtime

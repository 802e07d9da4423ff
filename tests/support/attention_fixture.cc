#include "tests/support/attention_fixture.h"

namespace mha_test {
namespace {

// The families that a back end may have.
std::vector<mha_attention_family> families_of(Backend backend) {
  if (backend == Backend::kCpu) return {MHA_ATTENTION_CPU};
  return {MHA_ATTENTION_HOPPER, MHA_ATTENTION_PORTABLE, MHA_ATTENTION_DECODE,
          MHA_ATTENTION_GENERIC};
}

const char* family_name(mha_attention_family family) {
  static const char* const kFamilyNames[] = {"auto",   "hopper",  "portable",
                                             "decode", "generic", "cpu"};
  return kFamilyNames[family];
}

// Whether the table of docs/attention.md promises the case to the family.
bool is_promised(mha_attention_family family, const AttentionCase& c) {
  if (family == MHA_ATTENTION_CPU || family == MHA_ATTENTION_GENERIC) return true;
  if (family == MHA_ATTENTION_DECODE || c.args.cache != nullptr) return false;
  const auto fits = [](int64_t dim) { return dim % 8 == 0 && dim <= 256; };
  const std::string layout = c.description.text("layout");
  return c.args.q.dtype != MHA_F32 && fits(c.args.q.shape[3]) && fits(c.args.out.shape[3]) &&
         layout != "offset" && layout != "strided" && c.args.scale >= 0;
}

}  // namespace

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const Backend backend : backends()) {
    for (const mha_attention_family family : families_of(backend)) all.push_back({backend, family});
  }
  return all;
}

void PrintTo(const Target& target, std::ostream* out) {
  *out << backend_name(target.backend);
  if (target.backend != Backend::kCpu) *out << "_" << family_name(target.family);
}

void FamilyTest::SetUp() {
  if (ctx == nullptr) GTEST_SKIP() << absence;
  const std::string refusal = AttentionCase(this, "queries=1", family).refusal(false);
  clear();
  if (!refusal.empty()) GTEST_SKIP() << refusal;
}

bool FamilyTest::check(const std::string& line) {
  SCOPED_TRACE(testing::Message() << "MHA_CASE='" << line << "'");
  AttentionCase c(this, line, family);
  const std::string forward = c.refusal(false);
  const std::string backward = c.has_backward() ? c.refusal(true) : "";
  if (is_promised(family, c)) {
    EXPECT_EQ(forward.empty() ? backward : forward, "");
  }
  if (forward.empty()) {
    EXPECT_TRUE(c.check(backward.empty()));
  }
  clear();
  return forward.empty();
}

void FamilyTest::check_all(std::initializer_list<const char*> lines, const std::string& defaults) {
  int ran = 0;
  for (const char* line : lines) ran += check(defaults + (defaults.empty() ? "" : " ") + line);
  if (ran == 0) GTEST_SKIP() << "the family covers none of these cases";
}

}  // namespace mha_test

#include "base/tactic_file.h"

#include <filesystem>
#include <fstream>
#include <mutex>

#include "base/error.h"
#include "base/os.h"

namespace spillway {
namespace {

constexpr int kVersion = 1;
constexpr const char* kMagic = "spillway-tactics";

TacticTable parse(std::istream& text, const std::string& gpu) {
  std::string word;
  int version = 0;
  require(text >> word >> version && word.ends_with(kMagic), "it is no tactic cache");
  require(version == kVersion, "its version is ", version, ", not ", kVersion);
  require(text >> word && word == gpu, "it is for the GPU ", word, ", not ", gpu);
  TacticTable table;
  while (text >> word && word != "end") {
    for (Tactic& tactic : table[word]) {
      unsigned kernel, warps, stages;
      require(text >> kernel >> warps >> stages && kernel <= unsigned(Tactic::Kernel::many_rows) &&
                  warps <= kMostWarps && stages <= kMostStages,
              "its entry ", word, " is damaged");
      tactic = {Tactic::Kernel(kernel), int(warps), int(stages)};
    }
  }
  require(word == "end", "it ends early");
  return table;
}

}  // namespace

TacticFile::TacticFile(const std::string& prefix, std::string gpu, bool writable, Log log)
    : gpu_(std::move(gpu)),
      path_(concat(prefix, ".spillway-v", kVersion, "-", gpu_, ".tactics")),
      writable_(writable),
      log_(std::move(log)) {}

TacticTable TacticFile::read() const {
  std::error_code failure;
  if (!std::filesystem::exists(path_, failure)) return {};
  try {
    std::ifstream text(path_);
    require(text.is_open(), "it cannot be opened");
    return parse(text, gpu_);
  } catch (const Error& error) {
    std::string aside = path_ + ".bad";
    for (int n = 2; std::filesystem::exists(aside, failure); ++n) aside = concat(path_, ".bad", n);
    if (writable_) std::filesystem::rename(path_, aside, failure);
    log_(Severity::warning, concat("the tactic cache ", path_, " is not used: ", error.what(),
                                   writable_ && !failure ? "; it is now " + aside : ""));
    return {};
  }
}

void TacticFile::add(TacticTable table) const {
  static std::mutex mutex;  // a rival process can still win, which costs only another measurement
  const std::lock_guard lock(mutex);
  table.merge(read());
  std::string text = concat(kMagic, " ", kVersion, "\n", gpu_, "\n");
  for (const auto& [product, tactics] : table) {
    text += product;
    for (const Tactic& tactic : tactics)
      text += concat("  ", int(tactic.kernel), " ", tactic.warps, " ", tactic.stages);
    text += "\n";
  }
  try {
    os::replace_file(path_, text + "end\n");
  } catch (const std::exception& error) {
    log_(Severity::warning, concat("the tactic cache ", path_, " is not saved: ", error.what()));
  }
}

}  // namespace spillway

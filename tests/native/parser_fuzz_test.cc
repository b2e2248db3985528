// Valid options, overrides, profiles and tactic caches, changed at random from a fixed seed. Each is refused
// with its cause, or gives a result that keeps the reader's promises.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>

#include "base/tactic_file.h"
#include "experts/policy/profile.h"
#include "run.h"

namespace spillway {
namespace {

using namespace std::literals;
namespace fs = std::filesystem;

constexpr int kRounds = 3000;
const std::string kOverrides = "session.moe.offload.node_overrides";
const offload::LayerSize kLayers[] = {{8, 2, 4096, "a"}, {8, 2, 6144, "b:0"}, {5, 2, 4096, "c"}};
const Log kQuiet = [](Severity, const std::string&) {};

std::mt19937 generator(1);

size_t below(size_t end) { return generator() % end; }

template <class List>
auto pick(const List& list) {
  return list[below(std::size(list))];
}

const std::string kWords[] = {"",
                              "0",
                              "1",
                              "-1",
                              "0.5",
                              "1e309",
                              "nan",
                              "auto",
                              "required",
                              "static",
                              "load",
                              "8192",
                              "65536",
                              "2147483647",
                              "2147483648",
                              "9223372036854775807",
                              "18446744073709551616",
                              " ",
                              "\r\n",
                              ";",
                              ":",
                              ",",
                              "=",
                              "*",
                              "end",
                              "\0"s,
                              "\xff\xff\xff\xff"};

std::string mutated(std::string text) {
  for (int changes = 1 + below(2); changes > 0; --changes) {
    const size_t at = below(text.size() + 1), length = below(6);
    switch (below(5)) {
      case 0:
        text.replace(at, length, pick(kWords));
        break;
      case 1:
        text.replace(at, 1, 1, char(below(256)));
        break;
      case 2:
        text.replace(at, 1, 1,
                     pick("\0\1\2\5\7"
                          "0129"));
        break;
      case 3:
        text.insert(below(text.size() + 1), text.substr(at, 8 * length));
        break;
      default:
        text.resize(at);
    }
  }
  return text;
}

// A fuzz that is always refused, or never, has not reached the code.
void require_both_outcomes(const char* what, int accepted) {
  require(accepted > kRounds / 100 && accepted < kRounds * 99 / 100, accepted, " ", what, " were accepted");
}

struct Folder {
  const fs::path path = fs::temp_directory_path() / concat("parser fuzz ", std::random_device{}());

  Folder() { create_directory(path); }
  ~Folder() { remove_all(path); }
};

// Overwriting a file would wait for the disk.
void write_anew(const std::string& path, const std::string& bytes) {
  fs::remove(path);
  std::ofstream(path) << bytes;
}

// Whether the entries were accepted, and then gave a plan within the device's memory.
bool plans(const std::map<std::string, std::string>& entries) {
  constexpr int64_t kFree = 1 << 30;
  offload::Plan plan;
  try {
    plan = offload::make_plan(kLayers, parse_options(entries, "provider.", kQuiet), {kFree});
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(message.find("session.moe.") != message.npos || message.find("ep.") != message.npos ||
                std::ranges::any_of(entries, [&](auto& entry) { return message.starts_with(entry.first); }),
            "'", message, "' names no option");
    return false;
  }
  require(plan.cache_bytes >= 0 && plan.cache_bytes <= std::min(kFree, plan.expert_bytes), "a cache of ",
          plan.cache_bytes, " bytes");
  for (const auto& sized : plan.classes)
    require(sized.slots >= 0 && sized.slots <= sized.most_slots, "slots");
  return true;
}

void options() {
  int accepted = 0;
  for (int round = 0; round < kRounds; ++round) {
    std::map<std::string, std::string> entries = {{"session.moe.offload.mode", "auto"}};
    for (int count = 1 + below(3); count > 0; --count) {
      const OptionInfo option = pick(option_table());
      const std::string value = below(2) ? pick(kWords) : option.default_value;
      entries[below(16) ? option.key : mutated(option.key)] = below(3) ? value : mutated(value);
    }
    accepted += plans(entries);
  }
  require_both_outcomes("options", accepted);
}

void overrides() {
  int accepted = 0;
  for (int round = 0; round < kRounds; ++round) {
    const int64_t slots = below(10), bytes = below(40000);
    const std::string text = concat("b:0:max_resident_slots=", slots, ", device_expert_bytes = ", bytes,
                                    "; *:max_resident_slots=1");
    const auto limits = parse_options({{kOverrides, text}}, "provider.", kQuiet).node_overrides.at("b:0");
    require(limits.max_resident_slots == slots && limits.device_expert_bytes == bytes, "misread ", text);
    accepted += plans({{"session.moe.offload.mode", "auto"}, {kOverrides, mutated(text)}});
  }
  require_both_outcomes("overrides", accepted);
}

void profiles() {
  const uint16_t words[] = {0x5453, 0x5052, 1, 0, 3, 0, 8, 0, 24, 0, 4, 0, 0, 7, 1, 0, 2, 4, 1, 1};
  const std::string valid(reinterpret_cast<const char*>(words), sizeof words);
  const Folder folder;
  const std::string path = folder.path / "profile";
  int accepted = 0;
  for (int round = 0; round < kRounds; ++round) {
    write_anew(path, mutated(valid));
    std::vector<offload::ExpertId> ranking;
    try {
      ranking = offload::read_profile(path, kLayers);
      ++accepted;
    } catch (const Error& error) {
      require(std::string_view(error.what()).find(path) != std::string::npos, error.what(), " names no file");
    }
    std::set<std::pair<int, int>> seen;
    for (const auto [layer, expert] : ranking) {
      require(layer >= 0 && layer < 3 && expert >= 0 && expert < kLayers[layer].experts &&
                  seen.emplace(layer, expert).second,
              "expert ", expert, " of layer ", layer, " was ranked");
    }
  }
  require_both_outcomes("profiles", accepted);
}

void tactic_caches() {
  const Folder folder;
  bool warned = false;
  const TacticFile file(folder.path / "model", "GPU", false, [&](Severity, const auto&) { warned = true; });
  file.add({{"a", {{{Tactic::Kernel::few_rows, 8, 2}}}}, {"b", {{{}, {Tactic::Kernel::many_rows}}}}});
  const std::string valid = concat(std::ifstream(file.path()).rdbuf());
  int accepted = 0;
  for (int round = 0; round < kRounds; ++round) {
    write_anew(file.path(), mutated(valid));
    warned = false;
    const TacticTable table = file.read();
    require(!warned || table.empty(), "a part of a damaged cache was used");
    accepted += !warned;
    for (const auto& [name, tactics] : table) {
      for (const auto [kernel, warps, stages] : tactics) {
        require(kernel >= Tactic::Kernel::automatic && kernel <= Tactic::Kernel::many_rows && warps >= 0 &&
                    warps <= kMostWarps && stages >= 0 && stages <= kMostStages,
                "the tactics of ", name, " are out of range");
      }
    }
  }
  require_both_outcomes("tactic caches", accepted);
}

}  // namespace
}  // namespace spillway

int main() {
  using namespace spillway;
  return run_tests({options, overrides, profiles, tactic_caches});
}

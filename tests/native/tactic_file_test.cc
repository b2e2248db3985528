#include "base/tactic_file.h"

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "run.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

const Tactics kFirst = {{{Tactic::Kernel::few_rows, 8, 2}, {}, {Tactic::Kernel::many_rows}}};
const Tactics kSecond = {{{}, {Tactic::Kernel::few_rows, 16, 3}}};
const std::string kHeader = "spillway-tactics 1\nGPU-1\n";
const std::string kEntry = "a  1 8 2  0 0 0  2 0 0  0 0 0  0 0 0  0 0 0  0 0 0  0 0 0  0 0 0\n";

struct Folder {
  const fs::path path = fs::temp_directory_path() / concat("tactic files ", std::random_device{}());
  std::string warnings;

  Folder() { create_directory(path); }
  ~Folder() { remove_all(path); }

  TacticFile open(bool writable = true, const char* name = "model", const char* gpu = "GPU-1") {
    return {path / name, gpu, writable, [this](Severity, const std::string& text) { warnings += text; }};
  }
};

std::string text_of(const std::string& path) { return concat(std::ifstream(path).rdbuf()); }

void version_1_is_written_and_read() {
  Folder folder;
  const TacticFile file = folder.open(true, "new folder/model");
  require(file.read().empty(), "a missing file is empty");
  file.add({{"a", kFirst}});
  require(text_of(file.path()) == kHeader + kEntry + "end\n", "it holds ", text_of(file.path()));
  std::ofstream(file.path()) << "\xef\xbb\xbfspillway-tactics 1\r\nGPU-1\r\n" << kEntry << "end\r\n";
  require(file.read() == TacticTable{{"a", kFirst}}, "an editor's BOM and CRLF change nothing");
  require(folder.open(true, "new folder/model", "GPU-2").read().empty(), "another GPU has another file");
  require(folder.warnings.empty(), folder.warnings);
}

void writers_merge() {
  Folder folder;
  folder.open().add({{"a", kFirst}, {"b", kFirst}});
  {
    std::vector<std::jthread> writers;
    for (const char* key : {"b", "c", "d"})
      writers.emplace_back([&, key] { folder.open().add({{key, kSecond}}); });
  }
  require(folder.open().read() == TacticTable{{"a", kFirst}, {"b", kSecond}, {"c", kSecond}, {"d", kSecond}},
          "an entry was lost");
  require(std::distance(fs::directory_iterator(folder.path), {}) == 1, "a draft was left");
}

void bad_files_are_set_aside() {
  Folder folder;
  int count = 0;
  for (const auto& [text, cause] : std::initializer_list<std::pair<std::string, const char*>>{
           {"\n", "no tactic cache"},
           {"spillway-tactics 2\n", "version is 2"},
           {"spillway-tactics 1\nGPU-2\nend\n", "for the GPU GPU-2"},
           {kHeader + kEntry, "ends early"},
           {kHeader + "a 1 17" + kEntry.substr(6) + "end\n", "entry a is damaged"},
           {kHeader + "a 1 -1" + kEntry.substr(6) + "end\n", "entry a is damaged"}}) {
    const std::string path = folder.open().path();
    std::ofstream(path) << text;
    require(folder.open(false).read().empty() && text_of(path) == text, "a file that is only loaded stays");
    folder.warnings.clear();
    require(folder.open().read().empty() && !fs::exists(path), "it is still in place: ", text);
    require(folder.warnings.find(cause) != std::string::npos, "'", folder.warnings, "' lacks ", cause);
    require(text_of(path + ".bad" + (++count > 1 ? concat(count) : "")) == text, "it was lost: ", text);
  }
}

void failure_to_save_is_a_warning() {
  Folder folder;
  std::ofstream(folder.path / "file") << "no folder";
  folder.open(true, "file/model").add({{"a", kFirst}});
  require(folder.warnings.find("is not saved") != std::string::npos, folder.warnings);
}

}  // namespace
}  // namespace spillway

int main() {
  using namespace spillway;
  return run_tests(
      {version_1_is_written_and_read, writers_merge, bad_files_are_set_aside, failure_to_save_is_a_warning});
}

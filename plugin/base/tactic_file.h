// The file that keeps the measured tactics of one kind of GPU. docs/options.md describes its format.
#pragma once

#include <map>

#include "base/log.h"
#include "base/tactic.h"

namespace spillway {

using TacticTable = std::map<std::string, Tactics>;  // by a word that describes the product

// Trouble with the file is only ever a warning.
class TacticFile {
 public:
  // `gpu` is one word. A `writable` file that is damaged or foreign is renamed when it is read.
  TacticFile(const std::string& prefix, std::string gpu, bool writable, Log log);

  const std::string& path() const { return path_; }
  TacticTable read() const;
  void add(TacticTable table) const;  // to what the file holds by now

 private:
  std::string gpu_, path_;
  bool writable_;
  Log log_;
};

}  // namespace spillway

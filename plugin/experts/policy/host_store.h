// Every expert of a session, where its file or the runtime has it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/mappings.h"
#include "base/os.h"
#include "base/parallel.h"
#include "formats/slot.h"

namespace spillway::offload {

class HostStore {
 public:
  struct Tensor {
    const uint8_t* data;
    int64_t bytes;
    os::File* file = nullptr;  // null for a tensor that exists in memory only
    int64_t offset = 0;
  };

  // One with a file is read through our own shared mapping: the runtime's is private, and CUDA cannot
  // register it.
  void add_tensor(const void* data, int64_t bytes, const std::optional<os::FileRegion>& file);
  // The layer's planes are tensors added before. Layers are numbered in the order of these calls.
  void add_layer(const ExpertLayer& layer);

  // The owner may point a tensor at a copy of its bytes.
  std::span<Tensor> tensors() { return tensors_; }

  const ExpertLayer& layer(int index) const { return layers_[index].layer; }
  const SlotLayout& layout(int index) const { return layers_[index].layout; }
  const uint8_t* strip_of(int layer, const Strip& strip, int expert) const;

  int layer_count() const { return static_cast<int>(layers_.size()); }
  bool is_in_files() const;

  // From now on `read` goes to the files, and not through their mappings. Every tensor must have a file.
  void use_reads() { uses_reads_ = true; }
  bool uses_reads() const { return uses_reads_; }

  // Copies [begin, end) of an expert's slot, alone or with `parallel`. Safe from several threads.
  void read(int layer, int expert, int64_t begin, int64_t end, uint8_t* to, Parallel* parallel) const;

  // The expert in the mappings.
  ExpertWeights weights_of(int layer, int expert) const;

  // Advice to the page cache, as in os::File.
  void prefetch(int layer, int expert) const;
  void forget(int layer) const;

 private:
  struct Layer {
    ExpertLayer layer;
    SlotLayout layout;
    int tensors[kProjections][kParts];  // of each plane that there is
  };

  const uint8_t* part_of(const Layer& layer, Projection projection, Part part, int expert) const;
  void read_piece(const Layer& layer, int expert, int64_t begin, int64_t end, uint8_t* to) const;

  std::map<std::string, os::File> files_;
  std::optional<os::Mappings> mappings_;  // since the last of those was mapped
  std::vector<Tensor> tensors_;
  std::map<const uint8_t*, int> tensor_at_;  // by the address that the runtime gave
  std::vector<Layer> layers_;
  bool uses_reads_ = false;
};

}  // namespace spillway::offload

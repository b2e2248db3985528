#include "experts/policy/host_store.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace spillway::offload {

void HostStore::add_tensor(const void* data, int64_t bytes, const std::optional<os::FileRegion>& region) {
  Tensor tensor{static_cast<const uint8_t*>(data), bytes};
  if (!tensor_at_.emplace(tensor.data, static_cast<int>(tensors_.size())).second) return;
  if (region) {
    const auto [opened, is_new] = files_.try_emplace(region->path, region->path);
    os::File& file = opened->second;
    require(region->offset >= 0 && region->offset <= file.size() - bytes, file.path(), " has ", file.size(),
            " bytes, too few for a tensor of ", bytes, " at offset ", region->offset);
    const uint8_t* stored = file.map() + region->offset;
    if (is_new) mappings_.emplace();
    // A program can replace an initializer's data and leave its place in the file as it was. Only then is
    // the file read here, since it may be larger than memory.
    if (mappings_->show_the_same(stored, data, bytes) || std::memcmp(stored, data, bytes) == 0)
      tensor = {stored, bytes, &file, region->offset};
  }
  tensors_.push_back(tensor);
}

void HostStore::add_layer(const ExpertLayer& layer) {
  Layer& added = layers_.emplace_back(Layer{layer, SlotLayout(layer), {}});
  for (Projection projection : {kGate, kUp, kDown}) {
    for (Part part : {kCodes, kScales, kZeros}) {
      const uint8_t* data = layer.banks[projection].planes[part].data;
      added.tensors[projection][part] = data ? tensor_at_.at(data) : -1;
    }
  }
}

const uint8_t* HostStore::part_of(const Layer& layer, Projection projection, Part part, int expert) const {
  const int tensor = layer.tensors[projection][part];
  return tensor < 0
             ? nullptr
             : tensors_[tensor].data + expert * layer.layer.banks[projection].planes[part].expert_bytes;
}

const uint8_t* HostStore::strip_of(int layer, const Strip& strip, int expert) const {
  return part_of(layers_[layer], strip.projection, strip.part, expert) + strip.start;
}

bool HostStore::is_in_files() const {
  return std::ranges::all_of(tensors_, [](const Tensor& tensor) { return tensor.file != nullptr; });
}

void HostStore::read_piece(const Layer& layer, int expert, int64_t begin, int64_t end, uint8_t* to) const {
  for (const Strip& strip : layer.layout) {
    const int64_t first = std::max(begin, strip.offset),
                  bytes = std::min(end, strip.offset + strip.bytes) - first;
    if (bytes <= 0) continue;
    const Tensor& tensor = tensors_[layer.tensors[strip.projection][strip.part]];
    const int64_t at = part_of(layer, strip.projection, strip.part, expert) - tensor.data + strip.start +
                       first - strip.offset;
    if (!uses_reads_) {
      std::memcpy(to + first - begin, tensor.data + at, bytes);
    } else {
      tensor.file->read_past_cache(tensor.offset + at, bytes, to + first - begin);
    }
  }
}

void HostStore::read(int layer, int expert, int64_t begin, int64_t end, uint8_t* to,
                     Parallel* parallel) const {
  if (!parallel) return read_piece(layers_[layer], expert, begin, end, to);
  const int64_t piece = round_up(ceil_div(end - begin, parallel->threads()), 64 << 10);
  parallel->for_each_throwing(ceil_div(end - begin, piece), [&](int64_t i) {
    read_piece(layers_[layer], expert, begin + i * piece, std::min(end, begin + (i + 1) * piece),
               to + i * piece);
  });
}

ExpertWeights HostStore::weights_of(int layer, int expert) const {
  return ExpertWeights::from(
      [&](Projection projection, Part part) { return part_of(layers_[layer], projection, part, expert); });
}

void HostStore::prefetch(int layer, int expert) const {
  for (const Strip& strip : layout(layer)) {
    const Tensor& tensor = tensors_[layers_[layer].tensors[strip.projection][strip.part]];
    if (tensor.file)
      tensor.file->prefetch(tensor.offset + (strip_of(layer, strip, expert) - tensor.data), strip.bytes);
  }
}

void HostStore::forget(int layer) const {
  for (const Strip& strip : layout(layer)) {
    const Tensor& tensor = tensors_[layers_[layer].tensors[strip.projection][strip.part]];
    if (tensor.file) tensor.file->forget(tensor.offset, tensor.bytes);
  }
}

}  // namespace spillway::offload

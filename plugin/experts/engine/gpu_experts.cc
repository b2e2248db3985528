#include "experts/engine/gpu_experts.h"

#include <algorithm>
#include <utility>

#include "base/progress.h"
#include "cuda/runtime/card.h"
#include "cuda/runtime/memory.h"
#include "experts/policy/read_ahead.h"

namespace spillway::offload {
namespace {

ExpertCall rows_of(ExpertCall call, const ExpertLayer& layer, int64_t first, int64_t most) {
  const int64_t values = first * layer.width() * size_of(call.type);
  const int64_t scores = first * layer.experts * size_of(call.score_type);
  call.input = static_cast<const uint8_t*>(call.input) + values;
  call.output = static_cast<uint8_t*>(call.output) + values;
  call.scores = static_cast<const uint8_t*>(call.scores) + scores;
  if (call.mixing) call.mixing = static_cast<const uint8_t*>(call.mixing) + scores;
  call.rows = static_cast<int>(std::min(most, call.rows - first));
  return call;
}

// Leaves a core for the thread that runs the session, and one for the driver. Where the GPU cannot read all
// experts, the CPU's speed decides a step's, so it takes the second of those.
int default_threads(const std::optional<HostTier>& tier) {
  const int spared = tier && !tier->is_all_pinned() ? 1 : 2;
  return std::clamp(os::usable_cores() - spared, 1, 32);
}

std::string mebibytes(int64_t bytes) { return concat(ceil_div(bytes, 1 << 20), " MiB"); }

}  // namespace

int GpuExperts::add(ExpertSource source) {
  sources_.push_back(std::move(source));
  return layer_count() - 1;
}

void GpuExperts::place(const std::filesystem::path& source_root, int64_t kv_cache_bytes) {
  if (placement_) return;
  const Options& options = session_.options;
  Options planned = options;
  if (options.lendable_bytes > 0 && !cuda::card().maps_pages) {
    planned.reserve_device_bytes = options.reserve_device_bytes.value_or(0) + options.lendable_bytes;
    planned.lendable_bytes = 0;
  }
  auto placement = std::make_unique<Placement>();
  HostStore& store = placement->store;
  std::vector<LayerSize> sizes;
  std::vector<cpu::Precision> precisions;
  int64_t packed_bytes = 0, bias_bytes = 0;
  for (const ExpertSource& source : sources_) {
    for (const ExpertSource::Tensor& tensor : source.tensors)
      store.add_tensor(tensor.data, tensor.bytes, tensor.file);
    store.add_layer(source.layer);
    sizes.push_back({source.layer.experts, source.layer.routing.top_k, SlotLayout(source.layer).bytes,
                     source.name, cuda::prompt_workspace_bytes(source.layer, source.type)});
    precisions.push_back(source.cpu_precision);
    packed_bytes += source.layer.experts * source.layer.expert_bytes();
    for (const Bank& bank : source.layer.banks) {
      for (const Plane& plane : {bank.bias, bank.factor})
        bias_bytes += plane.data ? source.layer.experts * plane.expert_bytes : 0;
    }
  }
  int64_t free = cuda::memory_capacity().free - (planned.lendable_bytes > 0 ? kDriverBytes : 0);
  free = std::max<int64_t>(std::min(free, session_.budget->remaining().value_or(INT64_MAX)) - bias_bytes, 0);
  const Plan& plan = placement->plan = make_plan(sizes, planned, {free, kv_cache_bytes});
  std::vector<ExpertId> ranking;
  if (!options.popularity_file.empty()) ranking = read_profile(source_root / options.popularity_file, sizes);

  Uploader& uploader = placement->uploader.emplace(store, upload_staging_bytes(options));
  ExpertCache& cache = placement->cache.emplace(sizes, plan, ranking);
  placement->checked.resize(cache.size());
  allocate(*placement);
  std::optional<HostTier>& tier = placement->tier;
  if (plan.offloads()) tier.emplace(options, plan, store, uploader, session_.log);
  cpu::WorkerPool& pool =
      placement->pool.emplace(options.cpu_threads > 0 ? options.cpu_threads : default_threads(tier));
  if (plan.offloads()) {
    placement->offloader.emplace(OffloadParts{session_, plan, store, uploader, pool, cache,
                                              *placement->device_cache, *tier, placement->layers},
                                 std::move(precisions));
  } else if (cuda::card().unified && store.is_in_files()) {
    store.use_reads();
  }
  log_plan(*placement, free);
  fill(*placement);
  session_.statistics.uploaded_bytes += uploader.take_uploaded_bytes();
  if (!plan.offloads()) {
    placement->uploader.reset();
    placement->pool.reset();
    store = {};
  }
  session_.statistics.expert_bytes += packed_bytes;
  session_.statistics.resident_bytes += std::min(packed_bytes, plan.cache_bytes);
  placement_ = std::move(placement);
  if (plan.lends) lender_ = session_.budget->add_lender(std::bind_front(&GpuExperts::lend, this));
}

// Nothing is lent while another thread runs the session.
void GpuExperts::lend(int64_t bytes) {
  const std::unique_lock lock(turn_, std::try_to_lock);
  if (lock && (!run_stream_ || run_thread_ == std::this_thread::get_id()))
    placement_->offloader->lend(bytes, run_stream_);
}

void GpuExperts::log_plan(const Placement& placement, int64_t free_bytes) const {
  const Plan& plan = placement.plan;
  std::string line = concat("plan: ", mebibytes(plan.cache_bytes), " of ", mebibytes(plan.expert_bytes),
                            " of experts on the GPU, of ", mebibytes(free_bytes), " free");
  if (plan.reserved_bytes > 0) line += concat("; ", mebibytes(plan.reserved_bytes), " reserved");
  if (placement.offloader) {
    line += concat("; ", mebibytes(plan.working_bytes), " of working memory",
                   plan.lends ? ", which the cache lends" : "", "; host source ", placement.tier->describe(),
                   "; ", placement.pool->threads(), " threads");
  }
  session_.log(Severity::info, line);
  if (!placement.offloader && session_.options.shortcuts.any()) {
    session_.log(Severity::warning, "pruning and substitution have no effect, as every expert is resident");
  }
}

void GpuExperts::allocate(Placement& placement) {
  const Plan& plan = placement.plan;
  const cuda::Stream stream = placement.uploader->stream();
  const auto keep = [&](cuda::Owned<uint8_t> memory) {
    return placement.memory.emplace_back(std::move(memory)).get();
  };
  uint8_t* device_journal =
      keep(cuda::allocate_within(session_.budget, sizeof(cuda::DeviceJournal), "the expert journal"));
  cuda::clear(device_journal, sizeof(cuda::DeviceJournal), stream);

  uint8_t* next = nullptr;  // of a resident session's experts
  if (plan.offloads()) {
    placement.device_cache.emplace(plan, session_.budget);
  } else {
    next = keep(cuda::allocate_within(session_.budget, plan.cache_bytes, "experts"));
  }
  for (int index = 0; index < std::ssize(sources_); ++index) {
    ExpertLayer layer = sources_[index].layer;
    const SlotLayout layout(layer);
    for (Bank& bank : layer.banks) {
      for (Plane* plane : {&bank.bias, &bank.factor}) {
        if (!plane->data) continue;
        const int64_t bytes = layer.experts * plane->expert_bytes;
        uint8_t* copy = keep(cuda::allocate_within(session_.budget, bytes, "expert biases"));
        cuda::copy(copy, std::exchange(plane->data, copy), bytes, stream);
      }
    }
    uint8_t* slots = plan.offloads() ? placement.device_cache->slots(plan.layers[index].size_class)
                                     : std::exchange(next, next + layer.experts * layout.bytes);
    placement.layers.push_back({index,
                                layer,
                                layout,
                                slots,
                                nullptr,
                                {},
                                !session_.options.unrounded_weights,
                                reinterpret_cast<cuda::DeviceJournal*>(device_journal)});
  }
}

void GpuExperts::fill(Placement& placement) {
  const bool offloads = placement.plan.offloads(), is_cold = !is_cached(placement.store.tensors());
  const auto each_resident = [&](int layer, const auto& body) {
    for (int expert = 0; expert < placement.layers[layer].layer.experts; ++expert) {
      const int slot = offloads ? placement.cache->slot(placement.cache->entry(layer, expert)) : expert;
      if (slot != ExpertCache::kAbsent) body(expert, slot);
    }
  };
  // The disk is kept a layer ahead.
  const auto prefetch = [&](int layer) {
    if (is_cold && layer < layer_count())
      each_resident(layer, [&](int expert, int) { placement.store.prefetch(layer, expert); });
  };
  Uploader& uploader = *placement.uploader;
  int64_t done = 0;
  placement.pool->wake();
  prefetch(0);
  for (const cuda::PlacedLayer& placed : placement.layers) {
    prefetch(placed.index + 1);
    if (!offloads && sources_[placed.index].check) {
      placement.pool->for_each_throwing(placed.layer.experts, [&](int64_t expert) {
        check(placement, placed.index, static_cast<int>(expert));
      });
    }
    each_resident(placed.index, [&](int expert, int slot) {
      uint8_t* const to = placed.slots + slot * placed.layout.bytes;
      if (offloads && placement.tier->is_all_pinned()) {
        uploader.send(placed.index, expert, nullptr, to);
      } else {
        uploader.stage(placed.index, expert, nullptr, to, &*placement.pool);
      }
      done += placed.layout.bytes;
    });
    uploader.flush();
    if (cuda::card().unified) placement.store.forget(placed.index);  // or the memory would hold them twice
    if (on_progress) on_progress(done, placement.plan.cache_bytes);
  }
  placement.pool->rest();
  cuda::synchronize(uploader.stream());
}

void GpuExperts::check(Placement& placement, int layer, int expert) const {
  const ExpertSource& source = sources_[layer];
  uint8_t& checked = placement.checked[placement.cache->entry(layer, expert)];
  if (!source.check || checked) return;
  const SlotLayout& layout = placement.store.layout(layer);
  const auto copy = std::make_unique_for_overwrite<uint8_t[]>(layout.bytes);
  placement.store.read(layer, expert, 0, layout.bytes, copy.get(), nullptr);
  try {
    source.check(expert, layout.weights_in(copy.get()));
    checked = true;
  } catch (const Error& error) {
    fail("node '", source.name, "': ", error.what());
  }
}

void GpuExperts::run(int layer, const ExpertCall& call, const cuda::Scratch& scratch, cuda::Stream stream,
                     cuda::Fault* fault) {
  const std::lock_guard lock(turn_);
  run_thread_ = std::this_thread::get_id();
  const cuda::PlacedLayer& placed = placement_->layers[layer];
  std::optional<Offloader>& offloader = placement_->offloader;
  const bool decode =
      call.rows <= session_.options.async_max_tokens && !(prompt_ && call.rows > cuda::kFewRows);
  const bool step = decode || (!offloader && call.rows <= cuda::kFewRows);
  const int most = offloader ? (step ? offloader->step_rows(layer) : offloader->batch_rows(layer, call.type))
                   : step    ? cuda::most_step_rows(placed.layer)
                             : cuda::rows_within(placed.layer, call.type, placement_->plan.working_bytes);
  // Parts of equal size, as a short last one would stream the experts for little.
  const int64_t parts = ceil_div(int64_t{call.rows}, most);
  const int rows = static_cast<int>(ceil_div(int64_t{call.rows}, parts));
  const auto each_part = [&](const auto& body) {
    for (int64_t first = 0; first < call.rows; first += rows) {
      prepare_record(layer, stream);
      body(rows_of(call, placed.layer, first, rows));
    }
  };
  if (offloader && !step) {
    return each_part([&](const ExpertCall& part) {
      offloader->run_batch(layer, part, call.rows, stream,
                           [&](int expert) { check(*placement_, layer, expert); });
    });
  }

  const int64_t bytes = cuda::Workspace(placed.layer, rows, call.type, nullptr).bytes;
  const cuda::Workspace workspace(placed.layer, rows, call.type, scratch(bytes));
  each_part([&](const ExpertCall& part) {
    if (offloader) return offloader->run_step(layer, part, workspace, stream, fault);
    step ? cuda::run_step(placed, nullptr, part, workspace, decode, stream)
         : cuda::run_batch(placed, part, workspace, stream);
  });
}

void GpuExperts::prepare_record(int layer, cuda::Stream stream) {
  Journal& journal = placement_->journal;
  if (journal.is_long() && !cuda::is_capturing(stream)) {
    cuda::synchronize(stream);
    read_journal();
  }
  placement_->layers[layer].record = journal.next_record();
}

void GpuExperts::begin_run(cuda::Stream stream, RunEntries entries) {
  const std::lock_guard lock(turn_);
  run_stream_ = stream, run_thread_ = std::this_thread::get_id();
  warm_up_ = entries.warm_up;
  prompt_ = entries.prompt;
  if (placement_ && placement_->offloader) placement_->offloader->begin_run(stream, entries);
}

void GpuExperts::after_launch() {
  if (placement_ && placement_->offloader) placement_->offloader->after_launch();
}

void GpuExperts::await(cuda::Stream stream) {
  if (placement_ && placement_->offloader) placement_->offloader->await(stream);
}

void GpuExperts::count(const cuda::Record& record) {
  Statistics& statistics = session_.statistics;
  const int64_t bytes = sources_[record.layer].layer.expert_bytes();
  statistics.routed_bytes += record.routes * bytes;
  statistics.distinct_bytes += record.distinct * bytes;
  if (!record.decode) return;
  const std::span outcomes(record.miss, record.routes);
  statistics.hits += std::ranges::count(outcomes, cuda::Record::kHit);
  statistics.misses += std::ranges::count_if(outcomes, [](int miss) { return miss >= 0; });
}

void GpuExperts::read_journal() {
  for (const cuda::Record* record : placement_->journal.take()) {
    if (!warm_up_) count(*record);
    if (!placement_->offloader || !record->decode) continue;
    placement_->offloader->observe(*record);
    if (!sources_[record->layer].check) continue;
    for (const int expert : std::span(record->expert, record->routes)) {
      if (!placement_->checked[placement_->cache->entry(record->layer, expert)])
        unchecked_.emplace(record->layer, expert);
    }
  }
}

void GpuExperts::end_run() {
  const std::lock_guard lock(turn_);
  run_stream_.reset();
  if (!placement_) return;
  read_journal();
  if (!placement_->offloader) return;
  const auto used = std::exchange(unchecked_, {});
  placement_->offloader->end_run();
  const int64_t uploaded = placement_->uploader->take_uploaded_bytes();
  if (!warm_up_) session_.statistics.uploaded_bytes += uploaded;
  for (const auto& [layer, expert] : used) check(*placement_, layer, expert);
}

}  // namespace spillway::offload

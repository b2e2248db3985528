// An expert layer on the GPU: routing, the projections, and the weighted sum.
#pragma once

#include <span>

#include "cuda/experts/workspace.h"
#include "cuda/runtime/runtime.h"
#include "formats/slot.h"

namespace spillway::cuda {

// A layer as the device sees it. The biases and factors of `layer` are in device memory.
struct PlacedLayer {
  int index;
  ExpertLayer layer;
  SlotLayout layout;
  uint8_t* slots;
  const int* slot_of_expert;  // negative where it is not resident; null where expert e is always in slot e
  Shortcuts shortcuts;
  bool round_weights;
  DeviceJournal* device_journal;
  Record* record;  // in pinned memory, for the execution that is being launched
};

// How a decode step gets the experts that are not resident.
struct MissPath {
  const HostAddresses* on_host;  // by expert
  Doorbell* doorbell;
  Mailbox mailbox;
  uint8_t* staging;  // device memory for a slot a miss
  int deadline_ms;
  bool outlasts_stops;  // time for which the host's process is stopped does not count
  Fault* fault;
  SideStream* side;  // for the hits, on a GPU whose launches cannot overlap within a stream
};

// The most rows, and at least one, whose workspace fits in `bytes`.
int rows_within(const ExpertLayer& layer, DType type, int64_t bytes);

// The most routes in a task of a batch, and the most tasks.
int task_capacity(const ExpertLayer& layer, int rows, DType type);
int most_tasks(const ExpertLayer& layer, int rows, DType type);

// A whole layer for up to `most_step_rows`. `misses` is null for a resident layer.
void run_step(const PlacedLayer& placed, const MissPath* misses, const ExpertCall& call,
              const Workspace& workspace, bool decode, Stream stream);

// A whole resident layer.
void run_batch(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, Stream stream);

// The parts of a layer whose tasks the host makes. First this sorts the routes by expert, and writes how many
// each expert has to pinned `counts`.
void route_batch(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, int* counts,
                 Stream stream);
// Copies tasks from pinned memory with a kernel: a DMA copy would queue behind the streamed weights.
void send_tasks(std::span<const Task> tasks, const Workspace& workspace, Stream stream);
void run_tasks(const PlacedLayer& placed, const ExpertCall& call, const Workspace& workspace, int first,
               int count, Stream stream);
// Routes that the CPU computes are *lent*. Pinned memory gives their places among the sorted routes.
void list_lent_routes(std::span<const int> places, const Workspace& workspace, Stream stream);
// These copy their input rows to pinned memory, and their results from it. Both are float32 [count, width].
void lend_routes(const ExpertLayer& layer, const ExpertCall& call, const Workspace& workspace, int count,
                 float* input, Stream stream);
void take_back_routes(const ExpertLayer& layer, const Workspace& workspace, int count, const float* outer,
                      Stream stream);
void combine(const ExpertLayer& layer, const ExpertCall& call, const Workspace& workspace, Stream stream);

// Where each expert of a session is. Both arrays are in device memory.
struct ResidencyTable {
  int* slots;
  HostAddresses* on_host;
};

struct Residence {
  int entry, slot;
  HostAddresses on_host;
};

// Between runs: changes entries of the table, sets the controls and forgets a missed deadline.
void prepare_run(ResidencyTable table, std::span<const Residence> changes, DeviceJournal* journal,
                 Controls controls, Stream stream);

}  // namespace spillway::cuda

// The steps of a program that spills: a model whose every read checks its value, so that a stale
// copy or a write that a move has lost is a fault.
#include "millpond/pause.h"
#include "player.hpp"
#include "sim/blas/blas.hpp"

namespace millpond::test {
namespace {

constexpr const char* kModelsTag = "model";
constexpr int kRows = 512;

}  // namespace

Matrix Player::new_matrix(Actor& actor, int rows) {
  const Bytes size = sizeof(float) * width_ * rows;
  actor.rejoin(kFirst);
  void* pointer = nullptr;
  check(millpond_allocate(gpu_->ordinal, size, actor.handle, libraries_[kFirst], &pointer));
  return {{reinterpret_cast<core::Address>(pointer), size}, sim::new_owner()};
}

Matrix Player::new_weight(Actor& actor) {
  const bool is_tagged = chance(3);
  has_tagged_weights_ = has_tagged_weights_ || is_tagged;
  check(millpond_set_tag(is_tagged ? kModelsTag : nullptr));
  Matrix weight = new_matrix(actor, width_);
  check(millpond_set_tag(nullptr));
  sim::touch(actor.handle, weight.range, weight.owner);
  write(weight, actor, "cupy_fill");
  return weight;
}

/// The actor must have followed all of the model's work.
void Player::free_weight(const Matrix& weight, const Actor& actor) {
  sim::run(actor.handle, {"cupy_sum", {{weight.range, weight.value}}});
  sim::touch(actor.handle, weight.range, weight.owner);
  check(millpond_record_stream(weight.pointer(), actor.handle));
  check(millpond_free(weight.pointer()));
}

void Player::write(Matrix& matrix, const Actor& actor, const char* kernel, bool hides_pointer) {
  matrix.value = sim::new_owner();
  sim::run(actor.handle, {kernel, {}, {{matrix.range, matrix.value}}, hides_pointer});
}

void Player::disturb(Matrix& weight, Actor& actor) {
  const bool is_trusted = program_.control == WholeProgram::kHiddenWriterTrusted;
  const auto update = [&](const Actor& writer) {
    if (chance(2)) return write(weight, writer, "cupy_add");
    write(weight, writer, is_trusted ? "cupy_impostor" : "anybodys_kernel", true);
  };
  switch (below(6)) {
    case 0:
      return update(actor);
    case 1: {
      const ActorRef writer = pick(gpu_->actors);
      sim::follow(writer->handle, sim::work_on(actor.handle));
      update(*writer);
      return sim::follow(actor.handle, sim::work_on(writer->handle));
    }
    case 2: {
      const Matrix& source = pick(gpu_->weights);
      if (&source == &weight) return;
      driver("cuMemcpyAsync", weight.range.begin, source.range.begin, source.range.size,
             actor.handle);
      weight.value = source.value;
      return;
    }
    case 3:
      free_weight(weight, actor);
      weight = new_weight(actor);
      return;
    case 4:
      return chance(2) ? allocate() : free();
    default:
      for (std::size_t left = below(30); left > 0; --left)
        sim::run(actor.handle, {"cupy_sum", {{weight.range, weight.value}}});
  }
}

ActorRef Player::take_model_over() {
  ActorRef actor = pick(gpu_->actors);
  if (gpu_->models_work) sim::follow(actor->handle, gpu_->models_work);
  return actor;
}

void Player::run_model() {
  const ActorRef actor = take_model_over();
  if (gpu_->weights.empty()) {
    for (std::size_t left = 6 + below(12); left > 0; --left)
      gpu_->weights.push_back(new_weight(*actor));
  }
  const std::size_t calm = 2 + below(24);
  for (std::size_t passes = 1 + below(3); passes > 0; --passes) {
    Matrix input = new_matrix(*actor, kRows);
    write(input, *actor, "cupy_fill");
    for (std::size_t layer = 0; layer < gpu_->weights.size(); ++layer) {
      if (chance(calm)) disturb(gpu_->weights[(layer + below(3)) % gpu_->weights.size()], *actor);
      const Matrix& weight = gpu_->weights[layer];
      Matrix result = new_matrix(*actor, kRows);
      const std::array values{weight.value, input.value, result.value = sim::new_owner()};
      cublasSgemm_v2(actor->handle, 0, 0, width_, kRows, width_, &values, weight.range.begin,
                     width_, input.range.begin, width_, 0, result.range.begin, width_);
      check(millpond_free(std::exchange(input, result).pointer()));
    }
    check(millpond_free(input.pointer()));
  }
  gpu_->models_work = sim::work_on(actor->handle);
}

void Player::drop_model() {
  if (gpu_->weights.empty()) return;
  const ActorRef actor = take_model_over();
  while (!gpu_->weights.empty()) free_weight(take(gpu_->weights), *actor);
  gpu_->models_work = nullptr;
}

/// Beside a stalled stream, these two calls give up.
void Player::offload() {
  if (!has_tagged_weights_) return;
  const auto move = chance(2) ? millpond_offload : millpond_resume;
  const millpond_status status = move(&kModelsTag, 1);
  if (status != MILLPOND_UNSUPPORTED) return check(status);
  if (sim::has_stall()) return;
  // Simulated work that was once stalled may go on until the host blocks for it.
  for (SimulatedGpu& gpu : gpus_) {
    enter(gpu);
    driver("cuCtxSynchronize");
  }
  check(move(&kModelsTag, 1));
}

}  // namespace millpond::test

// The chain between the logits and the softmax, run on one block of logits at a time.
#pragma once

#include "ops/chain/builder.h"
#include "ops/chain/passes/saved_forward.h"
#include "ops/loss/softmax.h"

namespace postops {

// The same chain for blocks, whose classes lie along dimension 1. Its operands are of rank 0 or 1
// and have the computed type, and it ends with a cast unless it is empty. Each operand of the given
// chain has one value, or one for each class.
ChainBuilder chain_for_blocks(Encoded encoded, at::TensorList operands, at::ScalarType logits);

// It runs such a chain with autograd, on logits of the shape [rows, classes].
at::Tensor plain_logit_chain(const at::Tensor& logits, Encoded encoded, at::TensorList operands);

class LogitChain {
 public:
  // `wanted` has a bit for each operand whose gradient is to be added up.
  LogitChain(Encoded encoded, at::TensorList operands, at::ScalarType logits, int64_t wanted = 0);

  bool is_empty() const { return passes_.empty(); }
  at::ScalarType computed() const { return dtypes_.computed; }

  // As measure_softmax() of the chain's result.
  void measure(const at::Tensor& logits, const BlockTargets& targets, const at::Tensor& moments,
               const at::Tensor& copy = {}) const;
  // Returns the logits' gradient: `spare`, which may be the logits, or else a fresh tensor.
  at::Tensor differentiate(const at::Tensor& logits, const BlockTargets& targets,
                           const at::Tensor& slopes, const at::Tensor& spare);

  // The totals over all blocks so far. They are undefined where not wanted.
  const std::vector<at::Tensor>& operand_grads() const { return operand_grads_; }

 private:
  at::Tensor entering(const at::Tensor& logits) const;
  std::vector<at::Tensor> operands_of(const ChainPiece& pass, const at::Tensor& logits,
                                      int64_t first_class) const;

  Dtypes dtypes_;
  std::vector<at::Tensor> operands_, operand_grads_;
  std::vector<ChainPiece> passes_;
};

}  // namespace postops

// Trains a small network through fused chains from libtorch, with no Python in the process.
// The Makefile says how to build it. Given the path of a `torch.jit.trace`, it also runs that.
#include <torch/script.h>
#include <torch_postops/postops.h>

#include <iostream>

namespace tp = torch_postops;

int main(int argc, char** argv) {
  torch::manual_seed(0);
  const at::Tensor x = torch::randn({256, 16}), target = x.sin();
  const auto parameter = [](at::IntArrayRef shape) {
    return (torch::randn(shape) * 0.1).requires_grad_();
  };
  const at::Tensor up = parameter({16, 64}), bias = parameter({64}), down = parameter({64, 16});

  for (int step = 0; step <= 300; ++step) {
    const at::Tensor hidden =
        tp::fused_postops(x.mm(up), {tp::steps::add(bias), tp::steps::gelu()});
    const at::Tensor y =
        tp::fused_postops(hidden.mm(down), {tp::steps::add(x), tp::steps::leaky_relu(0.5)});
    const at::Tensor loss = at::mse_loss(y, target);
    loss.backward();
    if (step % 100 == 0) std::cout << "loss " << loss.item<float>() << '\n';

    const torch::NoGradGuard no_grad;
    for (const at::Tensor& weight : {up, bias, down}) {
      weight.sub_(weight.grad(), /*alpha=*/3);
      weight.mutable_grad().reset();
    }
  }

  if (argc > 1) {
    const at::Tensor result = torch::jit::load(argv[1]).forward({x}).toTensor();
    std::cout << "trace " << result.sum().item<float>() << '\n';
  }
}

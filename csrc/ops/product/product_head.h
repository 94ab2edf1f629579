// A linear layer or a convolution as the head of a chain.
#pragma once

#include "ops/chain/builder.h"
#include "ops/fused/head.h"

namespace postops {

// Python holds these numbers. A convolution's is its spatial rank.
enum ProductForm : int64_t { kLinear, kConv1d, kConv2d, kAddmm };

struct ProductArguments {
  ProductForm form;
  at::Tensor input, weight, bias;  // Only addmm must have a bias.
  // A convolution has a number for each spatial dimension, or else a padding such as "same".
  at::DimVector stride, padding, dilation;
  std::optional<std::string> padding_name;
  int64_t groups = 1;
};

// These two are as in norm_head.h.
C10_EXPORT std::unique_ptr<Head> make_head(ProductArguments arguments);
C10_EXPORT at::Tensor run_public(ProductArguments arguments, const ChainBuilder& chain);

}  // namespace postops

#pragma once

/// cuBLAS's matrix products, which get copies on the GPU of operands that lie on the host.
namespace millpond::intercept {

/// Redirects the products of a loaded cuBLAS, unless that is done. It is cheap to call often. Only
/// a process that comes near to spilling calls it.
void tap_products();

}  // namespace millpond::intercept

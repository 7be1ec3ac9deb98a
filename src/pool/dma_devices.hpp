#pragma once

namespace millpond::core {

/// Whether the process has a device open whose kernel driver can pin GPU memory: a network card, or
/// that of GPUDirect Storage or GDRCopy. Pinning needs no call of CUDA's, so the tap may miss it.
/// True also if that cannot be told.
bool has_dma_device_open();

}  // namespace millpond::core

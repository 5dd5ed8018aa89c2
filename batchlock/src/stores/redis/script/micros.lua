-- This file is put in front of each script that prints a time or a fence.

-- Prints a number of µs. "%d" takes a C long, which may have only 32 bits, and "%.0f" is slow.
---@param micros integer
---@return string
local function print_micros(micros)
  local low = micros % 1e8
  return string.format('%d%08d', (micros - low) / 1e8, low)
end


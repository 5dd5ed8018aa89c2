-- The files of this folder are joined into one script, in this order:
--
--   prelude  owned  grant  lines  errands  contended
--
-- Each returns if the call needs nothing further. Lua builds a function anew whenever it passes
-- its definition, so a call that meets no waiter pays for none of the last three.
--
-- KEYS  the operations' keys in turn; then, if declared, the lines and the fence counter
-- ARGV  the header below, then each operation's arguments
--
-- A call is renewals, or errands, or else releases, changes of place and acquires in that order.
-- Redis does not roll a script back, so each operation checks everything before it writes.

local call, unpack, KEYS, ARGV = redis.call, unpack, KEYS, ARGV

local mode, key_count = ARGV[1], tonumber(ARGV[2])
-- How many keys are renewed or released, and how many have a change of place.
local owned_count, stand_count = tonumber(ARGV[3]), tonumber(ARGV[4])
local use_msetex = ARGV[5] == '1'
-- ARGV[6] matters only to contended.lua. This is the next argument to read.
local at = 7

local lines_key, fence_key = KEYS[key_count + 1], KEYS[key_count + 2]

-- `unpack` fails at 8,000 values.
local CHUNK = 1000

---@param from integer
---@param last integer
---@return integer
local function chunk_end(from, last)
  return last - from < CHUNK and last or from + CHUNK - 1
end

-- Runs DEL or EXISTS on KEYS[first..last].
---@param command 'DEL'|'EXISTS'
---@param first integer
---@param last integer
---@return integer
local function count(command, first, last)
  local total = 0
  for from = first, last, CHUNK do
    total = total + call(command, unpack(KEYS, from, chunk_end(from, last)))
  end
  return total
end

local clock, fence = 0, 0

---@return integer
local function now_us()
  if clock == 0 then
    local time = call('TIME')
    clock = time[1] * 1000000 + time[2]
  end
  return clock
end

-- One for each key that is missing, refused or found: {position, occupant, keys already owned}.
local notes = {}

-- The usual reply is one number, which is both the clock and the fence, or 0 for neither.
---@return integer|table
local function reply()
  if notes[1] or fence ~= clock or use_msetex ~= (ARGV[5] == '1') then
    return { clock, fence, use_msetex and 1 or 0, notes }
  end
  return fence
end


-- For replay.rs, which puts it in front of a script. TIME and every TTL then follow the test's
-- clock, which is the key "clock". The expiries are in the hash "expiries".

local real = redis
local clock = real.call('GET', 'clock') + 0
local now = clock / 1000

local expiries = real.call('HGETALL', 'expiries')
for index = 1, #expiries, 2 do
  if expiries[index + 1] + 0 <= now then
    real.call('DEL', expiries[index])
    real.call('HDEL', 'expiries', expiries[index])
  end
end

---@param call function
---@return function
local function on_the_clock(call)
  return function(command, ...)
    local args = { ... }
    local is_get = args[#args] == 'GET'
    local ttl_at = is_get and #args - 1 or #args
    local ttl = (command == 'PEXPIRE' or args[ttl_at - 1] == 'PX') and args[ttl_at]
    if command == 'TIME' then
      return { 0, clock }
    elseif command == 'PTTL' and call('PTTL', args[1]) >= 0 then
      return call('HGET', 'expiries', args[1]) - now
    end
    args[ttl_at] = ttl and '3600000' or args[ttl_at]
    local reply = call(command, unpack(args))
    if ttl and (reply == 1 or is_get or type(reply) == 'table' and reply.ok) then
      call('HSET', 'expiries', args[1], string.format('%.0f', now + ttl))
    end
    return reply
  end
end

-- As on a 32-bit server, where "%d" prints a C long.
local lua_string = string
local string = { find = string.find, match = string.match, sub = string.sub }
function string.format(pattern, ...)
  local args, index = { ... }, 0
  for kind in pattern:gmatch('%%[%d.]*(%a)') do
    index = index + 1
    args[index] = kind == 'd' and math.min(args[index], 2 ^ 31 - 1) or args[index]
  end
  return lua_string.format(pattern, unpack(args))
end

local redis = {
  call = on_the_clock(real.call),
  pcall = on_the_clock(real.pcall),
  sha1hex = real.sha1hex,
}


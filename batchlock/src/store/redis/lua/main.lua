-- Returns the clock (0 if unread), the fence, whether MSETEX may be used again, and each reply.

local replies, key, at = { 0, 0, 0 }, 1, HEADER + 1
while ARGV[at] do
  local count = tonumber(ARGV[at + 1])
  local reply, arg_count = operations[ARGV[at]](key, key + count - 1, at + 2)
  replies[#replies + 1] = reply
  key, at = key + count, at + 2 + arg_count
end
save_lines_and_wake()
replies[1], replies[2], replies[3] = clock, fence, use_msetex and 1 or 0
return replies

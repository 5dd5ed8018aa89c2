-- Shared keys, permits and rates. This file is put in front of every script, and defines open_shares.
--
-- Such a key is one sorted set with a TTL, called a list here. A share is one lease on the key, or one
-- grant of a rate. Taking, renewing or releasing a share reads only a few members. Listing or freeing
-- the key, and merging or refunding a rate, read them all. In order of score, the members are:
--
--   "<owner> <weight> <details>"   the text of each share, at an address that its owner gives
--   "batchlock/3 <mode>"           the header, at minus the total weight
--   "<owner>"                      each share, at its expiry in ms
--
-- A rate's share is never renewed, so its whole text is at its expiry, and it has no other member.
--
-- "Now" is the latest expiry less the key's TTL, so shares age with their key even if it moves to a server
-- with another clock. A script that fails halfway can only slow that clock, or leave the total too high.

---@alias Wanted { mode: string, limit: number?, weight: number, window: number?, text: string? }
---@alias ShareList { key: string, mode: string, total: number, now: number, expiry: number, earliest: number?,
---  is_written: boolean?, is_cut: boolean?, is_granted: boolean?, by_owner: table<string, string>? }
---  Its key ends at `expiry`. `earliest` is the first expiry that it had when it was opened.

local function open_shares()
  local MOST_HOLDERS, PLENTY = 100000, 32
  -- A rate that has more than MOST_GRANTS keeps the latest KEPT_GRANTS, and merges the rest.
  local MOST_GRANTS, KEPT_GRANTS, BUCKETS = 640, 256, 128
  local RATE_DETAILS_SIZE = 128
  -- "Now" is rounded down, which must not shorten a rate's window.
  local ROUNDING = 1
  local call, format, match, sub, max = redis.call, string.format, string.match, string.sub, math.max

  ---@type table<string, ShareList>, table<string, Wanted>
  local by_key, modes = {}, {}

  ---@param owner string
  ---@return string
  local function address(owner)
    return format('-1%015d', tonumber(sub(redis.sha1hex(owner), 1, 7), 16))
  end

  -- The text of the share whose `member` is at its expiry.
  ---@param list ShareList
  ---@param member string
  ---@return string
  local function text_of(list, member)
    local at = list.mode ~= 'rate' and address(member)
    for _, text in ipairs(at and call('ZRANGE', list.key, at, at, 'BYSCORE') or {}) do
      if match(text, '^%S+') == member then
        return text
      end
    end
    return member
  end

  ---@param text string
  ---@return number
  local function weight_of(text)
    return tonumber(match(text, '^%S+ (%d+)')) or 0
  end

  -- Makes the key end at `expiry`. The TTL is read again, or the running time of each script would slow the
  -- shares' clock. A full server allows this as a script's first write, and then allows the others too.
  ---@param list ShareList
  ---@param expiry number
  local function set_expiry(list, expiry)
    local left = expiry - list.expiry + max(call('PTTL', list.key), 1)
    call('PEXPIRE', list.key, format('%.0f', max(left, 1)))
    list.expiry, list.is_written = expiry, true
  end

  ---@param key string
  local function delete(key)
    by_key[key] = nil
    call('DEL', key)
  end

  ---@param list ShareList
  ---@param members string[]
  local function drop(list, members)
    local gone = {}
    for index, member in ipairs(members) do
      local text = text_of(list, member)
      gone[2 * index - 1], gone[2 * index], list.total = member, text, list.total - weight_of(text)
    end
    if list.total <= 0 then
      return delete(list.key)
    end
    call('ZREM', list.key, unpack(gone))
    call('ZADD', list.key, -list.total, 'batchlock/3 ' .. list.mode)
  end

  -- Opens the key's list as it is, and also returns the key's TTL. A user who may not read sorted sets
  -- gets an error, unless the list `is_optional`: the key then counts as foreign.
  ---@param key string
  ---@param is_optional boolean?
  ---@return ShareList?, number
  local function open(key, is_optional)
    local ttl = call('PTTL', key)
    if ttl < 0 or call('MGET', key)[1] then
      return nil, ttl
    end
    local first = redis.pcall('ZRANGE', key, '(-1e15', '+inf', 'BYSCORE', 'LIMIT', '0', '2', 'WITHSCORES')
    if first.err and not is_optional and not match(first.err, 'WRONGTYPE') then
      call('ZRANGE', key, '0', '0')
    end
    local mode = first[4] and match(first[1], '^batchlock/3 (%l+)$')
    if mode ~= 'shared' and mode ~= 'permit' and mode ~= 'rate' then
      return nil, ttl
    end
    local expiry = call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2] + 0
    local total, now, earliest = -first[2], expiry - max(ttl, 1), first[4] + 0
    return { key = key, mode = mode, total = total, now = now, expiry = expiry, earliest = earliest }, ttl
  end

  -- Merges a rate's older grants into one for each span of time, which returns with the latest of them. The
  -- spans are aligned powers of two, so merging a grant again does not delay it again.
  ---@param list ShareList
  local function merge(list)
    local found, width = call('ZRANGE', list.key, '1', -KEPT_GRANTS, 'WITHSCORES'), 1
    while width * BUCKETS < list.expiry - list.now do
      width = width * 2
    end
    local first_kept, gone, merged, weight = found[#found] + 0, {}, {}, 0
    local at, expiry = 1, found[2] + 0
    while expiry < first_kept do
      local next_expiry = found[at + 3] + 0
      gone[#gone + 1], weight = found[at], weight + weight_of(found[at])
      if next_expiry == first_kept or next_expiry >= expiry - expiry % width + width then
        merged[#merged + 1], merged[#merged + 2] = expiry, format('+%.0f %.0f', expiry, weight)
        weight = 0
      end
      at, expiry = at + 2, next_expiry
    end
    if gone[1] then
      call('ZREM', list.key, unpack(gone))
      call('ZADD', list.key, unpack(merged))
    end
  end

  -- The text of a new share. In a rate's, the window takes the place of the time, so that a repeat of an acquire
  -- makes the same text.
  ---@param wanted Wanted
  ---@param owner string
  ---@param details string "<ms> <pid> <host> <label>"
  ---@return string
  local function new_text(wanted, owner, details)
    wanted.text = wanted.text or format(wanted.window and ' %.0f %.0f' or ' %.0f ', wanted.weight, wanted.window)
    return owner .. wanted.text .. (wanted.window and sub(match(details, ' .*'), 1, RATE_DETAILS_SIZE) or details)
  end

  -- The member that is at the expiry of the owner's share, if the owner has one. This reads all of a rate.
  ---@param list ShareList?
  ---@param owner string
  ---@return string?
  local function find(list, owner)
    if not list or list.mode ~= 'rate' then
      return list and call('ZSCORE', list.key, owner) and owner or nil
    elseif not list.by_owner then
      list.by_owner = {}
      for _, member in ipairs(call('ZRANGE', list.key, '1', '-1')) do
        list.by_owner[match(member, '^%S*')] = member
      end
    end
    return list.by_owner[owner]
  end

  -- Finds the share to wait for, and returns its member and its expiry. It is the first to expire, or for a
  -- rate, the first whose return leaves room.
  ---@param list ShareList
  ---@param wanted Wanted
  ---@return string, number
  local function next_to_return(list, wanted)
    local is_timed = list.mode == 'rate' and wanted.mode == 'rate'
    local excess, skipped, count = is_timed and list.total + wanted.weight - wanted.limit or 0, 0, 1
    local member, expiry = nil, nil
    repeat
      local found = call('ZRANGE', list.key, '(0', '+inf', 'BYSCORE', 'LIMIT', skipped, count, 'WITHSCORES')
      for at = 1, #found, 2 do
        member, expiry, excess = found[at], found[at + 1], excess - weight_of(found[at])
        if excess <= 0 then
          break
        end
      end
      skipped, count = skipped + count, 4 * count
    until excess <= 0 or not found[1]
    return member, expiry + 0
  end

  local shares = { find = find, delete = delete }

  -- Reads "<mode>", "<mode>:<limit>:<weight>" or "rate:<limit>:<weight>:<window in ms>".
  ---@param text string
  ---@return Wanted
  function shares.wanted(text)
    if not modes[text] then
      local mode, limit, weight, window = match(text, '(%l+):?(%d*):?(%d*):?(%d*)')
      modes[text] = {
        mode = mode, limit = tonumber(limit), weight = tonumber(weight) or 1, window = tonumber(window),
      }
    end
    return modes[text]
  end

  -- The key's list, without the shares that have expired. If it has no list, this also returns its TTL.
  ---@param key string
  ---@param is_optional boolean?
  ---@return ShareList?, number?
  function shares.read(key, is_optional)
    if by_key[key] then
      return by_key[key]
    end
    local list, ttl = open(key, is_optional)
    local earliest = list and list.earliest
    by_key[key] = list
    while by_key[key] and earliest <= list.now do
      local expired = call('ZRANGE', key, '(0', list.now, 'BYSCORE', 'LIMIT', '0', '1000')
      drop(list, expired)
      earliest = #expired == 1000 and call('ZRANGE', key, '(0', '+inf', 'BYSCORE', 'LIMIT', '0', '1',
        'WITHSCORES')[2] + 0 or math.huge
    end
    return by_key[key], ttl
  end

  -- The owners of the shares that expire first.
  ---@param list ShareList
  ---@param most integer it is -1 for all of them
  ---@return string[]
  function shares.owners(list, most)
    local owners = call('ZRANGE', list.key, '(0', '+inf', 'BYSCORE', 'LIMIT', '0', most)
    for index, member in ipairs(owners) do
      owners[index] = match(member, '^%S*')
    end
    return owners
  end

  -- Makes the owner's share last for at least `ttl`. Returns whether the owner has one.
  ---@param list ShareList?
  ---@param owner string
  ---@param ttl string
  ---@return boolean
  function shares.extend(list, owner, ttl)
    local old = list and call('ZSCORE', list.key, owner)
    local expiry = old and list.now + ttl
    if old and expiry > old + 0 then
      if expiry > list.expiry or not list.is_written then
        set_expiry(list, max(expiry, list.expiry))
      end
      call('ZADD', list.key, expiry, owner)
    end
    return old and true or false
  end

  -- Removes the owner's share. Returns whether the owner had one.
  ---@param list ShareList?
  ---@param owner string
  ---@return boolean
  function shares.remove(list, owner)
    local member = find(list, owner)
    if member then
      drop(list, { member })
      list.is_cut = true
      if list.by_owner then
        list.by_owner[owner] = nil
      end
    end
    return member ~= nil
  end

  -- Gives the owner a share of a key that is free or is held in this mode. If it has one, that starts afresh.
  ---@param key string
  ---@param wanted Wanted
  ---@param owner string
  ---@param details string "<ms> <pid> <host> <label>"
  ---@param ttl string
  ---@param clock integer the server's time in µs
  function shares.add(key, wanted, owner, details, ttl, clock)
    local list, is_rate = shares.read(key), wanted.mode == 'rate'
    if not is_rate and shares.extend(list, owner, ttl) then
      return
    end
    local is_new, now = not list, list and list.now or math.floor(clock / 1000)
    list = list or { key = key, mode = wanted.mode, total = 0, now = now, expiry = now + 1 }
    local expiry = now + (is_rate and wanted.window + ROUNDING or ttl)
    if expiry > list.expiry then
      set_expiry(list, expiry)
    end
    local total, header = list.total + wanted.weight, 'batchlock/3 ' .. list.mode
    local text = new_text(wanted, owner, details)
    if is_rate then
      if call('ZADD', key, -total, header, expiry, text) == 0 then
        total = list.total
        call('ZADD', key, -total, header)
      end
    else
      call('ZADD', key, -total, header, expiry, owner, address(owner), text)
    end
    if is_new then
      call('PEXPIRE', key, format('%.0f', expiry - now))
    end
    by_key[key], list.total, list.by_owner, list.is_granted = list, total, nil, true
  end

  -- Whether the key has the share that `add` would give it.
  ---@param key string
  ---@param wanted Wanted
  ---@param owner string
  ---@param details string
  ---@return string|false?
  function shares.has(key, wanted, owner, details)
    return shares.read(key) and call('ZSCORE', key, wanted.window and new_text(wanted, owner, details) or owner)
  end

  -- Returns whether the key has room for the `wanted` mode, the key's mode or "free", its total weight, and
  -- its list or else its TTL. This applies the compatibility table of `protocol/mode.rs`.
  ---@param key string
  ---@param wanted Wanted
  ---@return boolean, string, number, ShareList|number
  function shares.look(key, wanted)
    local list, ttl = shares.read(key, wanted.mode == 'exclusive')
    if not list then
      return ttl == -2, ttl == -2 and 'free' or 'exclusive', 0, ttl
    end
    local is_crowded = list.mode == 'permit' and wanted.mode == 'permit' and list.total >= MOST_HOLDERS
      and call('ZCARD', key) > 2 * MOST_HOLDERS
    local total = is_crowded and 2 ^ 32 - 1 or list.total
    local has_room = list.mode == wanted.mode and (not wanted.limit or total + wanted.weight <= wanted.limit)
    return has_room, list.mode, total, list
  end

  -- Whether this call has already been granted a rate, and that still has plenty of room. The caller's next
  -- waiters may then follow in the same turn. Taking turns one by one could not use that room up.
  ---@param key string
  ---@param wanted Wanted
  ---@return boolean?
  function shares.may_follow(key, wanted)
    local list = by_key[key]
    return list and list.is_granted and wanted.mode == 'rate' and list.total + PLENTY * wanted.weight <= wanted.limit
  end

  -- The ms until an expiry may make room for the `wanted` mode. The script must not have changed any share.
  ---@param list ShareList
  ---@param wanted Wanted
  ---@return number
  function shares.time_to_room(list, wanted)
    local known = list.mode == 'shared' and list.expiry
      or list.mode == 'permit' and list.earliest > list.now and list.earliest
    return (known or select(2, next_to_return(list, wanted))) - list.now
  end

  -- Returns the key's mode and its total weight. If it exists, that is followed by its TTL and its value,
  -- which is false unless the key is a string. For a list, it is followed by "now" and by
  -- { mode, text, expiry } of the share to wait for.
  ---@param key string
  ---@param wanted Wanted
  ---@return string, number, number?, string|table|false?
  function shares.one_holder(key, wanted)
    local _, mode, total, list = shares.look(key, wanted)
    if mode == 'free' then
      return mode, total
    elseif mode == 'exclusive' then
      return mode, total, list, call('MGET', key)[1]
    end
    local member, expiry = next_to_return(list, wanted)
    return mode, total, list.now, { mode, text_of(list, member), expiry }
  end

  -- If the key has a list, returns "now" and { mode, then the text and the expiry of each live share }. This
  -- writes nothing.
  ---@param key string
  ---@return number?, table?
  function shares.all_holders(key)
    local list = open(key, true)
    if not list then
      return nil
    end
    local found, texts, holders = call('ZRANGE', key, '0', '-1', 'WITHSCORES'), {}, { list.mode }
    for at = 1, #found, 2 do
      local member, score = found[at], found[at + 1] + 0
      if score <= -1e15 then
        texts[match(member, '^%S*')] = member
      elseif score > list.now then
        holders[#holders + 1], holders[#holders + 2] = texts[member] or member, score
      end
    end
    return list.now, holders
  end

  -- Makes each key end with its last share, and keeps each rate small.
  function shares.save()
    for key, list in pairs(by_key) do
      local latest = list.is_cut and call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2] + 0
      if latest and latest < list.expiry then
        set_expiry(list, latest)
      end
      local may_be_large = list.is_granted and list.mode == 'rate' and list.total > MOST_GRANTS
      if may_be_large and call('ZCARD', key) > MOST_GRANTS + 1 then
        merge(list)
      end
    end
  end

  return shares
end


-- The limits of one port, across processes. Redis runs this atomically, on its own clock.
--
-- A process reports all that it holds and asks for at most one op, so a call can be repeated, and
-- a server that has lost its data can be told again. `server.py` describes the call and the reply.
-- Times are whole microseconds and amounts whole millionths, which Lua's numbers add exactly.

local STATE, DATES, AMOUNTS, WAKE, LOADED = unpack(KEYS)
local NEVER, SECOND = 2 ^ 53, 1000000
local call, loads = cjson.decode(ARGV[1]), ARGV[2]
local time = redis.call('TIME')
local now = time[1] * SECOND + time[2]

local function read(packed)
  return packed and cmsgpack.unpack(packed)
end

local state = read(redis.call('GET', STATE))

-- Recovery

-- Whether the server is not the one that the state was written on, its id, and how long it has run.
local function identify()
  local info = redis.pcall('INFO', 'server')
  if type(info) == 'string' then
    local id, uptime = info:match('run_id:(%x+)'), info:match('uptime_in_seconds:(%d+)')
    return state and state.server and state.server ~= id, id, math.max(uptime - 1, 0) * SECOND
  end
  -- INFO is forbidden. But a server that has just started or taken over lacks this script.
  if loads then redis.call('SET', LOADED, now, 'NX', 'PX', math.ceil(call.lease / 1000)) end
  local loaded = tonumber(redis.call('GET', LOADED))
  return state and loaded and loaded > state.epoch, nil, loaded and now - loaded or NEVER
end

-- A server that may have lost data grants nothing for one lease, while live processes report.
local function recover()
  local is_another, id, uptime = identify()
  if state and not is_another and call.heard <= state.heard then
    state.server = state.server or id
    return
  end
  local quiet = call.lease
  if not state then
    if not call.epoch then quiet = quiet - uptime end -- It may be the port's first use.
    redis.call('DEL', DATES, AMOUNTS)
    state = { processes = {}, meters = {}, held_until = 0, heard = now }
  end
  state.server, state.epoch, state.opens = id, now, now + quiet
end

-- If nobody at all was heard, the server may have been the one that was cut off. Each process then
-- gets half a lease in which to speak, but only once.
local function expire_leases()
  for name, process in pairs(state.processes) do
    local half = process.lease / 2
    if now - state.heard > half and process.expires < now + half and not process.extended then
      process.expires, process.extended = now + half, true
    elseif process.expires <= now then
      state.processes[name] = nil
    end
  end
end

-- Windows: rule L2, as in issue_spec/machine/meter.py. A meter counts the charges from `first` on.

local function amounts_of(id)
  return read(redis.call('HGET', AMOUNTS, id)) or {}
end

local function name_of(window)
  return string.format('%.0f %s', window.per, window.unit)
end

-- A charge of rule L11 is against one window, by its name.
local function cost_in(window, amounts)
  return amounts[window.unit] or amounts[name_of(window)] or 0
end

local function sum(window, from, to)
  local total = 0
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', DATES, from, to)) do
    total = total + cost_in(window, amounts_of(id))
  end
  return total
end

local function meter_of(rate)
  local name = name_of(rate)
  if not state.meters[name] then
    local first = now - rate.per + 1
    local total = sum(rate, first, NEVER)
    state.meters[name] = { per = rate.per, unit = rate.unit, first = first, total = total }
  end
  state.meters[name].used = now
  return state.meters[name]
end

-- Returns the longest span that is still in use.
local function expire_charges()
  local longest = 0
  for name, meter in pairs(state.meters) do
    local first = now - meter.per + 1
    meter.total = meter.total - sum(meter, meter.first, first - 1)
    meter.first = first
    if meter.used < first then
      state.meters[name] = nil
    else
      longest = math.max(longest, meter.per)
    end
  end
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', DATES, 0, now - longest)) do
    redis.call('HDEL', AMOUNTS, id)
  end
  redis.call('ZREMRANGEBYSCORE', DATES, 0, now - longest)
  return longest
end

-- Adds a charge, or replaces the one with this id. Returns the amounts that it replaces, if any.
local function set_charge(id, at, amounts)
  if not next(state.meters) then return end
  local old_at = tonumber(redis.call('ZSCORE', DATES, id))
  local old = old_at and amounts_of(id)
  for _, meter in pairs(state.meters) do
    if old_at and old_at >= meter.first then meter.total = meter.total - cost_in(meter, old) end
    if at >= meter.first then meter.total = meter.total + cost_in(meter, amounts) end
  end
  redis.call('ZADD', DATES, at, id)
  redis.call('HSET', AMOUNTS, id, cmsgpack.pack(amounts))
  return old
end

local function window_fits_at(rate, cost)
  local meter = meter_of(rate)
  local excess, due = meter.total + cost - rate.limit, now
  local rank = excess > 0 and redis.call('ZCOUNT', DATES, 0, meter.first - 1)
  while excess > 0 do
    local page = redis.call('ZRANGE', DATES, rank, rank + 31, 'WITHSCORES')
    if #page == 0 then break end
    for i = 1, #page, 2 do
      excess, due = excess - cost_in(rate, amounts_of(page[i])), page[i + 1] + rate.per
      if excess <= 0 then break end
    end
    rank = rank + 32
  end
  return due
end

-- Buckets: rules L10 and K7. Each has a meter too, which keeps the charges of its last span.

local old_buckets

-- What a bucket has used now, if it had used `used` one span ago.
local function replay(rate, used)
  local at = now - rate.per
  local charges = redis.call('ZRANGEBYSCORE', DATES, at + 1, NEVER, 'WITHSCORES')
  for i = 1, #charges, 2 do
    used = math.max(used - (charges[i + 1] - at) * rate.refill, 0)
    used, at = used + (amounts_of(charges[i])[rate.unit] or 0), tonumber(charges[i + 1])
  end
  return math.max(used - (now - at) * rate.refill, 0)
end

local function bucket_of(rate)
  if not state.buckets[rate.bucket] then
    local before = old_buckets[rate.bucket]
    for _, other in pairs(old_buckets) do
      if other.unit == rate.unit then before = before or other end
    end
    local used = before and before.used or replay(rate, 0)
    state.buckets[rate.bucket] = { unit = rate.unit, refill = rate.refill, used = used }
  end
  return state.buckets[rate.bucket]
end

-- The rates of a request are the port's present ones, so its buckets take over from the old.
local function refill_buckets()
  old_buckets = state.buckets or {}
  for _, bucket in pairs(old_buckets) do
    bucket.used = math.max(bucket.used - (now - state.heard) * bucket.refill, 0)
  end
  state.buckets = call.request and {} or old_buckets
end

local function draw_on_buckets(amounts, sign)
  for _, bucket in pairs(state.buckets) do
    bucket.used = math.max(bucket.used + sign * (amounts[bucket.unit] or 0), 0)
  end
end

-- Rates of either kind

local function counted(rate)
  return rate.bucket and bucket_of(rate).used or meter_of(rate).total
end

-- The first time, from now on, at which `cost` fits.
local function fits_at(rate, cost)
  if cost > rate.limit then return NEVER end
  if not rate.bucket then return window_fits_at(rate, cost) end
  local wait = math.ceil(math.max(counted(rate) + cost - rate.limit, 0) / rate.refill)
  return math.min(now + wait, NEVER)
end

-- Rule L11. `id` names the charge that a window gets.
local function lower(rate, left, id)
  local excess = rate.size - counted(rate) - left
  if excess > 0 and rate.bucket then
    bucket_of(rate).used = rate.size - left
  elseif excess > 0 then
    set_charge(id, now, { [name_of(rate)] = excess })
  end
end

local function take_charges(longest)
  local were_lost = false
  for _, charge in ipairs(call.charges) do
    local is_known = set_charge(charge.id, charge.at, charge.amounts)
    were_lost = were_lost or (not is_known and charge.at > now - longest)
  end
  for i, change in ipairs(call.changes) do
    if change.more then draw_on_buckets({ [change.unit] = change.more }, 1) end
    for j, rate in ipairs(change.left and call.rates or {}) do
      local id = table.concat({ call.process, call.serial, i, j }, ' ')
      if rate.unit == change.unit then lower(rate, change.left, id) end
    end
  end
  for _, rate in ipairs(were_lost and call.rates or {}) do
    -- Nobody knows what was spent before the last span, so assume the most.
    if rate.bucket then bucket_of(rate).used = math.max(counted(rate), replay(rate, rate.size)) end
  end
end

-- Keys: rule K2. A key that is full waits outside the queue, so that it delays no other.

-- Whether the key has room for this, besides what other processes have waited longer for.
local function has_room(name, key, wanted)
  local own = (state.processes[name].waiting_keys or {})[key]
  local taken, since = wanted.slots, own and own.since or NEVER
  for other, process in pairs(state.processes) do
    taken = taken + ((process.slots_by_key or {})[key] or 0)
    local rival = (process.waiting_keys or {})[key]
    if rival and (rival.since < since or (rival.since == since and other < name)) then
      taken = taken + rival.slots
    end
  end
  return taken <= wanted.per_key
end

local function wake(name)
  local list = WAKE .. name:match('^[^:]*') -- One for all the ports of a process.
  redis.call('RPUSH', list, name)
  redis.call('PEXPIRE', list, math.ceil(state.processes[name].lease / 1000))
end

-- Returns the caller's waiting keys that have room, and wakes the others who have such a key.
local function serve_keys()
  local callers = {}
  for name, process in pairs(state.processes) do
    for key, wanted in pairs(process.waiting_keys or {}) do
      local had_room = wanted.has_room
      wanted.has_room = has_room(name, key, wanted)
      if wanted.has_room and name == call.process then
        callers[#callers + 1] = key
      elseif wanted.has_room and not had_room then
        wake(name)
      end
    end
  end
  return callers
end

-- The queue: one request for each process, in order of asking, with negative priorities last.

local function queue()
  local names = {}
  for name, process in pairs(state.processes) do
    if process.request then names[#names + 1] = name end
  end
  table.sort(names, function(one, other)
    local a, b = state.processes[one].request, state.processes[other].request
    if a.low ~= b.low then return b.low end
    if a.since ~= b.since then return a.since < b.since end
    return one < other
  end)
  return names
end

-- What a request waits for, and until when. It leaves room for all that is `taken` ahead of it.
local function obstacle(name, taken, spent)
  local process = state.processes[name]
  local request = process.request
  if state.opens > now then return 'server', state.opens end
  if request.key and not has_room(name, request.key, request) then return 'key', NEVER end
  if request.size and taken + request.slots > request.size then return 'slots', NEVER end
  if state.held_until > now then return 'hold', state.held_until end
  local due = now
  for _, rate in ipairs(process.rates) do
    local cost = request.amounts[rate.unit] or 0
    if cost > 0 then due = math.max(due, fits_at(rate, cost + (spent[rate.unit] or 0))) end
  end
  return due > now and 'rate' or 'granted', due
end

local function grant(process, request)
  set_charge(request.id, now, request.amounts)
  draw_on_buckets(request.amounts, 1)
  process.slots, process.request = process.slots + request.slots, nil
  if request.key then
    process.slots_by_key[request.key] = (process.slots_by_key[request.key] or 0) + request.slots
    process.waiting_keys[request.key] = nil
  end
end

local function wait_for_key(process, request)
  local since = (process.waiting_keys[request.key] or { since = now }).since
  process.waiting_keys[request.key] = {
    slots = request.slots, per_key = request.per_key, since = since,
  }
  process.request = nil
end

-- Answers the caller, and wakes the others who can go sooner than they were told.
local function serve()
  local taken, spent, answer = 0, {}, 'idle'
  for _, process in pairs(state.processes) do taken = taken + process.slots end
  for _, name in ipairs(queue()) do
    local process = state.processes[name]
    local request = process.request
    local reason, due = obstacle(name, taken, spent)
    if name == call.process then
      answer = reason
    elseif due < process.due or reason == 'key' then
      wake(name)
    end
    process.due = due
    if reason == 'key' then
      wait_for_key(process, request)
    elseif name == call.process and reason == 'granted' then
      taken = taken + request.slots
      grant(process, request)
    else
      taken = taken + request.slots
      for unit, amount in pairs(request.amounts) do spent[unit] = (spent[unit] or 0) + amount end
    end
  end
  return answer
end

-- The call

if state then now = math.max(now, state.heard) end -- The clock may have been set back.
recover()
local before = state.processes[call.process]
if before and before.serial > call.serial then
  return redis.error_reply('ERR a later call has overtaken this one')
end
expire_leases()
refill_buckets()
state.heard = now
state.held_until = math.max(state.held_until, call.held_until, now + call.hold)

for _, rate in ipairs(call.rates) do meter_of(rate) end
local longest = expire_charges()
for _, rate in ipairs(call.rates) do counted(rate) end -- Any new bucket, before the corrections.
take_charges(longest)

local request = call.request
if request then
  request.since = request.since or now
  -- It may have been granted already, in a reply that was lost.
  if redis.call('ZSCORE', DATES, request.id) then
    draw_on_buckets(set_charge(request.id, now, {}) or {}, -1)
  end
end
local caller = {
  serial = call.serial, lease = call.lease, expires = now + call.lease,
  slots = call.slots, slots_by_key = call.slots_by_key, waiting_keys = call.waiting_keys,
  rates = call.rates, request = request, due = NEVER,
}
local is_present = request or call.slots > 0 or next(call.waiting_keys)
state.processes[call.process] = is_present and caller or nil
local answer = serve()
local keys_with_room = serve_keys()

local totals, needed = {}, math.max(longest, state.held_until - now)
for i, rate in ipairs(call.rates) do totals[i] = string.format('%.0f', counted(rate)) end
for _, bucket in pairs(state.buckets) do needed = math.max(needed, bucket.used / bucket.refill) end
local keep = math.ceil((math.min(needed, NEVER) + 60 * SECOND + call.lease) / 1000)
redis.call('SET', STATE, cmsgpack.pack(state), 'PX', keep)
redis.call('PEXPIRE', DATES, keep)
redis.call('PEXPIRE', AMOUNTS, keep)
return { answer, now, caller.due, state.epoch, state.held_until, totals, keys_with_room }

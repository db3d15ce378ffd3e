-- The limits of one port, across processes. Redis runs this atomically, on its own clock.
--
-- A process reports all that it holds and asks for at most one op, so a call can be repeated, and
-- a server that has lost its data can be told again. `server.py` describes the call and the reply.
-- Times are whole microseconds and amounts whole millionths, which Lua's numbers add exactly.

local STATE, DATES, AMOUNTS, WAKE = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local NEVER, SECOND = 2 ^ 53, 1000000
local call = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * SECOND + time[2]

local function read(packed)
  return packed and cmsgpack.unpack(packed)
end

local state = read(redis.call('GET', STATE))

-- Recovery

-- A server that may have lost data grants nothing for one lease, while live processes report.
local function recover()
  local info = redis.call('INFO', 'server')
  local server = info:match('run_id:(%x+)')
  if state and state.server == server then return end
  local quiet = call.lease
  if not state and not call.epoch then -- It may be the port's first use.
    quiet = quiet - math.max(info:match('uptime_in_seconds:(%d+)') - 1, 0) * SECOND
  end
  if not state then
    redis.call('DEL', DATES, AMOUNTS)
    state = { processes = {}, meters = {}, held_until = 0, heard = now }
  end
  state.server, state.epoch, state.opens = server, now, now + quiet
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

-- Rates: rule L2, as in issue_spec/machine/meter.py. A meter counts the charges from `first` on.

local function cost_of(id, unit)
  return (read(redis.call('HGET', AMOUNTS, id)) or {})[unit] or 0
end

local function sum(unit, from, to)
  local total = 0
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', DATES, from, to)) do
    total = total + cost_of(id, unit)
  end
  return total
end

local function meter_of(rate)
  local name = string.format('%.0f %s', rate.per, rate.unit)
  if not state.meters[name] then
    local first = now - rate.per + 1
    local total = sum(rate.unit, first, NEVER)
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
    meter.total = meter.total - sum(meter.unit, meter.first, first - 1)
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

-- Adds a charge, or replaces the one with this id.
local function set_charge(id, at, amounts)
  if not next(state.meters) then return end
  local old_at = tonumber(redis.call('ZSCORE', DATES, id))
  for _, meter in pairs(state.meters) do
    if old_at and old_at >= meter.first then meter.total = meter.total - cost_of(id, meter.unit) end
    if at >= meter.first then meter.total = meter.total + (amounts[meter.unit] or 0) end
  end
  redis.call('ZADD', DATES, at, id)
  redis.call('HSET', AMOUNTS, id, cmsgpack.pack(amounts))
end

-- The first time, from now on, at which `cost` fits.
local function fits_at(rate, cost)
  if cost > rate.limit then return NEVER end
  local meter = meter_of(rate)
  local excess, due = meter.total + cost - rate.limit, now
  local rank = excess > 0 and redis.call('ZCOUNT', DATES, 0, meter.first - 1)
  while excess > 0 do
    local page = redis.call('ZRANGE', DATES, rank, rank + 31, 'WITHSCORES')
    if #page == 0 then break end
    for i = 1, #page, 2 do
      excess, due = excess - cost_of(page[i], rate.unit), page[i + 1] + rate.per
      if excess <= 0 then break end
    end
    rank = rank + 32
  end
  return due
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
local function obstacle(process, taken, spent)
  local request = process.request
  if state.opens > now then return 'server', state.opens end
  if request.size and taken + request.slots > request.size then return 'slots', NEVER end
  if state.held_until > now then return 'hold', state.held_until end
  local due = now
  for _, rate in ipairs(process.rates) do
    local cost = request.amounts[rate.unit] or 0
    if cost > 0 then due = math.max(due, fits_at(rate, cost + (spent[rate.unit] or 0))) end
  end
  return due > now and 'rate' or 'granted', due
end

-- Answers the caller, and wakes the others who can go sooner than they were told.
local function serve()
  local taken, spent, answer = 0, {}, 'idle'
  for _, process in pairs(state.processes) do taken = taken + process.slots end
  for _, name in ipairs(queue()) do
    local process = state.processes[name]
    local request = process.request
    local reason, due = obstacle(process, taken, spent)
    if name == call.process then
      answer = reason
    elseif due < process.due then
      redis.call('RPUSH', WAKE .. name, 1)
      redis.call('PEXPIRE', WAKE .. name, math.ceil(process.lease / 1000))
    end
    process.due, taken = due, taken + request.slots
    if name == call.process and reason == 'granted' then
      set_charge(request.id, now, request.amounts)
      process.slots, process.request = process.slots + request.slots, nil
    else
      for unit, amount in pairs(request.amounts) do spent[unit] = (spent[unit] or 0) + amount end
    end
  end
  return answer
end

-- The call

if state then now = math.max(now, state.heard) end -- The clock may have been set back.
recover()
local before = state.processes[call.process]
if before and before.serial > call.serial then return nil end -- Its sender gave up on it.
expire_leases()
state.heard = now
state.held_until = math.max(state.held_until, call.held_until, now + call.hold)

for _, rate in ipairs(call.rates) do meter_of(rate) end
local longest = expire_charges()
for _, charge in ipairs(call.charges) do set_charge(charge.id, charge.at, charge.amounts) end

local request = call.request
if request then
  request.since = request.since or now
  -- It may have been granted already, in a reply that was lost.
  if redis.call('ZSCORE', DATES, request.id) then set_charge(request.id, now, {}) end
end
local caller = {
  serial = call.serial, lease = call.lease, expires = now + call.lease,
  slots = call.slots, rates = call.rates, request = request, due = NEVER,
}
state.processes[call.process] = (request or call.slots > 0) and caller or nil
local answer = serve()

local totals = {}
for i, rate in ipairs(call.rates) do totals[i] = string.format('%.0f', meter_of(rate).total) end
local keep = math.ceil((math.max(longest, state.held_until - now) + 60 * SECOND + call.lease) / 1000)
redis.call('SET', STATE, cmsgpack.pack(state), 'PX', keep)
redis.call('PEXPIRE', DATES, keep)
redis.call('PEXPIRE', AMOUNTS, keep)
return { answer, now, caller.due, state.epoch, state.held_until, totals }

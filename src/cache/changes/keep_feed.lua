-- One service's feed of changes. Every call gives its last stamp, and how far it can be trusted.
-- Times and stamps are microseconds by Redis's clock.
local feed, members, all_writes, covered_writes = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
-- Members that are no endpoint of the service, and so cannot stand for one that is silent.
local spares = KEYS[5]
local message, replicas, veto_for = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local member, vouched, acknowledged = ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])
local own_settle, is_leaving, is_spare = tonumber(ARGV[7]), ARGV[8] == '1', ARGV[9] == '1'
local lease, evict_after = tonumber(ARGV[10]), tonumber(ARGV[11])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local state = redis.call('HMGET', feed, 'stamp', 'veto', 'uncovered', 'settle')
local stamp, old_veto = tonumber(state[1]) or 0, tonumber(state[2]) or 0
local old_settle = tonumber(state[4]) or 0
local veto, settle = old_veto, math.max(old_settle, own_settle)
-- Until a veto ends, writes may go untold, so there is no lease.
local function veto_until(at)
  if at > now then veto = math.max(veto, at) end
end

-- A sidecar of the first format has written or purged, and says so only on its own channel.
local uncovered = (redis.call('GET', all_writes) or 0) - (redis.call('GET', covered_writes) or 0)
local has_doubt = uncovered ~= tonumber(state[3])

local score = 0
local function note(set, is_in)
  if is_in then redis.call('ZADD', set, score, member) else redis.call('ZREM', set, member) end
end
if member ~= '' then
  -- It is new, and its app may be. Or a failover has lost what it sent.
  local known = tonumber(redis.call('ZSCORE', members, member))
  if not known or known < acknowledged or is_leaving then
    has_doubt, settle = true, own_settle
    veto_until(now + settle)
  end
  -- It has told of all writes up to this time. A heartbeat that was held up does not look new.
  score = vouched > 0 and math.min(vouched, now) or now - lease
  note(members, not is_leaving)
  note(spares, is_spare and not is_leaving)
end

local oldest = tonumber(redis.call('ZRANGE', members, 0, 0, 'WITHSCORES')[2])
if oldest and oldest < now - evict_after then
  redis.call('ZREMRANGEBYSCORE', members, '-inf', now - evict_after)
  redis.call('ZREMRANGEBYSCORE', spares, '-inf', now - evict_after)
  veto_until(now + lease + settle)
end
local count = math.max(0, redis.call('ZCARD', members) - redis.call('ZCARD', spares))
if count < replicas then veto_until(now + lease + settle) end
if veto_for > 0 then veto_until(now + veto_for + settle) end
if veto <= now then veto = 0 end

if has_doubt or (veto > 0) ~= (old_veto > 0) then
  message = (message == '' or message == '?') and '?' or '*'
end
if message ~= '' then
  local previous = stamp
  stamp = math.max(stamp + 1, now)
  redis.call('PUBLISH', feed, string.format('%d %d ', previous, stamp) .. message)
end
if message ~= '' or veto ~= old_veto or settle ~= old_settle then
  redis.call('HSET', feed, 'stamp', stamp, 'veto', veto, 'uncovered', uncovered, 'settle', settle)
end
return { stamp, now, (veto == 0 and oldest) and math.abs(now - oldest) or -1, count, score, settle }

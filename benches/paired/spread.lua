-- Gives one header each of many values in turn.
-- Arguments: the header's name, the values' prefix, and how many there are.

function init(args)
  wrk.headers[args[1]] = args[2] .. "@"
  before, after = wrk.format():match("(.*)@(.*)")
  count, sent = tonumber(args[3]), 0
end

function request()
  sent = sent + 1
  return before .. (sent % count + 1) .. after
end

function done(summary)
  print(summary.requests, summary.errors.status)
end

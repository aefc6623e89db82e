// Reads a .nettrace file with Microsoft's TraceEvent library: first only to count its events, and then
// to name each event's stack, as PerfView and `dotnet-trace report` do. Each is repeated for 4 s.
// Prints the count, and the CPU seconds of the fastest pass of each.
// Usage: TimeTraceEvent FILE

using System;
using System.Collections.Generic;
using System.Diagnostics;
using Microsoft.Diagnostics.Tracing;
using Microsoft.Diagnostics.Tracing.Etlx;

var eventCount = 0;
var countingSeconds = MeasureFastestPass(() =>
{
    eventCount = 0;
    using var source = new EventPipeEventSource(args[0]);
    source.AllEvents += _ => eventCount++;
    source.Process();
});
var namingSeconds = MeasureFastestPass(() =>
{
    using var log = new TraceLog(TraceLog.CreateFromEventPipeDataFile(args[0], "trace.etlx"));
    var counts = new Dictionary<string, int>();
    foreach (var data in log.Events)
        if (data.CallStack()?.CodeAddress.FullMethodName is { } name)
            counts[name] = counts.GetValueOrDefault(name) + 1;
});
Console.WriteLine($"{eventCount} {countingSeconds} {namingSeconds}");

static double MeasureFastestPass(Action read)
{
    var (minSeconds, stopwatch) = (double.MaxValue, Stopwatch.StartNew());
    for (var pass = 0; pass < 5 || stopwatch.Elapsed.TotalSeconds < 4; pass++)
    {
        var start = Environment.CpuUsage.TotalTime;
        read();
        minSeconds = Math.Min(minSeconds, (Environment.CpuUsage.TotalTime - start).TotalSeconds);
    }
    return minSeconds;
}

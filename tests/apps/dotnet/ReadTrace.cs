// Reads a .nettrace file with Microsoft's TraceEvent library, and prints a JSON summary.
// Usage: ReadTrace FILE

using System;
using System.Collections.Generic;
using System.Text.Json;
using Microsoft.Diagnostics.Tracing;
using Microsoft.Diagnostics.Tracing.Etlx;

var (eventCount, sampleCount) = (0, 0);
var commandLines = new List<string>();
using (var source = new EventPipeEventSource(args[0]))
{
    source.Dynamic.All += traceEvent =>
    {
        if (traceEvent.EventName == "ProcessInfo") commandLines.Add(traceEvent.PayloadStringByName("CommandLine"));
    };
    source.AllEvents += traceEvent =>
    {
        eventCount++;
        if (traceEvent.ProviderName == "Microsoft-DotNETCore-SampleProfiler") sampleCount++;
    };
    source.Process();
}
// PerfView and Visual Studio open a trace through this conversion.
using var log = new TraceLog(TraceLog.CreateFromEventPipeDataFile(args[0]));
Console.WriteLine(JsonSerializer.Serialize(new { eventCount, sampleCount, commandLines, lostEventCount = log.EventsLost }));

<?xml version="1.0" encoding="utf-8"?>
<!-- The shape of a collection plan, with made-up events. -->
<CollectionPlan xmlns="urn:schemas-microsoft-com:visualstudio:tracelog">
  <StartupInfo><LogFileName/><LogFileDirectory/><MaximumLogFileSize>4000</MaximumLogFileSize></StartupInfo>
  <TraceInstrumentation enabled="false">
    <Options>PresetFull</Options>
    <ModuleList isExclusionList="true"><Name>Microsoft.</Name></ModuleList>
    <ProcessList isExclusionList="true"><Name>devenv.exe</Name></ProcessList>
  </TraceInstrumentation>
  <DiagnosticEventInstrumentation enabled="true">
    <ModuleList isExclusionList="true"/>
    <ProcessList isExclusionList="true"><Name>devenv.exe</Name></ProcessList>
  </DiagnosticEventInstrumentation>
  <TracePointProvider>
    <DiagnosticEventSpecifications>
      <DiagnosticEventSpecification>
        <CategoryId>system.data</CategoryId>
        <SettingsName _locID="settingsName.Sql.Query">Query</SettingsName>
      </DiagnosticEventSpecification>
      <DiagnosticEventSpecification enabled="true">
        <SettingsName _locID="settingsName.Sql.Connect">Connect</SettingsName>
        <CategoryId>system.data</CategoryId>
      </DiagnosticEventSpecification>
      <DiagnosticEventSpecification enabled="false">
        <CategoryId>file.access</CategoryId>
        <SettingsName _locID="settingsName.File.Open">Open</SettingsName>
      </DiagnosticEventSpecification>
      <DiagnosticEventSpecification enabled="false">
        <CategoryId>file.access</CategoryId>
        <SettingsName _locID="settingsName.File.Delete">Delete</SettingsName>
      </DiagnosticEventSpecification>
    </DiagnosticEventSpecifications>
  </TracePointProvider>
</CollectionPlan>

# The collector's cmdlets, with their documented parameters and prompts. machine.py does the rest.

function Invoke-Machine([string[]] $Words) {
    $client = [Net.Sockets.TcpClient]::new('127.0.0.1', [int] $env:MACHINE_PORT)
    $writer = [IO.StreamWriter]::new($client.GetStream())
    $writer.WriteLine((ConvertTo-Json -Compress (@('cmdlet', $env:MODULE_ON_WINDOWS) + $Words)))
    $writer.Flush()
    $reply = [IO.StreamReader]::new($client.GetStream()).ReadLine() | ConvertFrom-Json
    if ($reply.error) { throw $reply.error }
    $reply.value
}

function Start-IntelliTraceCollection {
    [CmdletBinding(SupportsShouldProcess, ConfirmImpact = 'High')]
    param(
        [Parameter(Mandatory)] [string] $ApplicationPool,
        [Parameter(Mandatory)] [string] $CollectionPlan,
        [Parameter(Mandatory)] [string] $OutputPath
    )
    if ($PSCmdlet.ShouldProcess($ApplicationPool)) { Invoke-Machine 'start', $ApplicationPool, $CollectionPlan, $OutputPath }
}

function Checkpoint-IntelliTraceCollection {
    [CmdletBinding(SupportsShouldProcess, ConfirmImpact = 'High')]
    param([Parameter(Mandatory)] [string] $ApplicationPool)
    if ($PSCmdlet.ShouldProcess($ApplicationPool)) { Invoke-Machine 'checkpoint', $ApplicationPool }
}

function Stop-IntelliTraceCollection {
    [CmdletBinding(SupportsShouldProcess, ConfirmImpact = 'High')]
    param([Parameter(Mandatory)] [string] $ApplicationPool)
    if ($PSCmdlet.ShouldProcess($ApplicationPool)) { Invoke-Machine 'stop', $ApplicationPool }
}

function Get-IntelliTraceCollectionStatus {
    [CmdletBinding()]
    param([string] $ApplicationPool)
    Invoke-Machine 'status', $ApplicationPool
}

Export-ModuleMember -Function *-IntelliTrace*

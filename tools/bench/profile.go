package main

import (
	"errors"
	"os"
	"runtime/pprof"

	"monitord/internal/batch"
	"monitord/internal/config"
)

// profileAnalysis analyses dir in this process, without and with an output directory, under the CPU profiler.
func (t *trial) profileAnalysis(dir string) error {
	file, err := os.CreateTemp(t.profileDir, t.name+"-*.pprof")
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		for _, output := range []string{"", "", t.joinPath("output")} {
			c := config.Default()
			c.Dirs, c.Output = []string{dir}, output
			_, runErr := batch.Run(t.ctx, c, nil)
			err = errors.Join(err, runErr)
		}
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}
